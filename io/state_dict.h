#pragma once

/// @file
/// Checkpoints of a whole training state. Every rank of the context calls these functions, each
/// with the entries that it has. All throw IoError if a file is missing or damaged, or cannot be
/// written.

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transfer/transfer_side.h>
#include <stridemesh/io/safetensors.h>

namespace stridemesh {
namespace detail {
class BackgroundSave;
enum class Format : std::uint8_t;
}  // namespace detail

/// Marks a tensor or a StateValue that differs by rank, such as the state of a random generator.
template <class T>
struct PerRank {
  /// This rank's own.
  T value;
};
/// @private
template <class T>
PerRank(T) -> PerRank<T>;

/// One rank's entries of a training state, by name. It shares their tensors, and copies none.
/// @code
/// sm::StateDict state;
/// state.add("model.w", x);
/// state.add("step", 1000);
/// sm::save_async(ctx, "run/step-1000/", state).wait();
///
/// sm::load_into(ctx, *sm::latest_checkpoint(ctx, "run"), state);
/// assert(state.value("step").to_int() == 1000);
/// @endcode
class StateDict {
 public:
  StateDict() = default;
  /// @private
  StateDict(TransferSide tensors, ValueMap values, std::set<std::string> per_rank)
      : tensors_(std::move(tensors)), values_(std::move(values)), per_rank_(std::move(per_rank)) {}

  /// All ranks of the tensor's mesh add it. Several meshes may hold equal copies of one name.
  void add(std::string name, const DistTensor& tensor);
  /// Adds a replica, which must be equal on all ranks that add it.
  void add(std::string name, const DenseTensor& tensor);
  /// Adds one box of a global tensor.
  void add(Block block);
  /// Adds a value, which must be equal on all ranks that add it. A load replaces it.
  void add(std::string name, StateValue value);

  /// Adds a tensor or a value of which each rank saves and loads its own.
  void add(const std::string& name, const PerRank<DenseTensor>& tensor);
  template <std::convertible_to<StateValue> T>
  void add(const std::string& name, const PerRank<T>& own) {
    add(name, StateValue(own.value));
    per_rank_.insert(name);
  }

  /// Adds each entry under `prefix`, a dot and its name, or under its name alone if `prefix` is
  /// empty.
  template <class Entry>
  void add(const std::string& prefix, const std::map<std::string, Entry>& entries) {
    for (const auto& [name, entry] : entries)
      add(detail::concat(prefix, prefix.empty() ? "" : ".", name), entry);
  }

  /// The value of this name. It throws if none was added.
  const StateValue& value(const std::string& name) const;

  /// The entries are tensors() and values(). is_per_rank() says whether one was added as a PerRank.
  const TransferSide& tensors() const { return tensors_; }
  const ValueMap& values() const { return values_; }
  ValueMap& values() { return values_; }
  bool is_per_rank(const std::string& name) const { return per_rank_.contains(name); }

 private:
  TransferSide tensors_;
  ValueMap values_;
  std::set<std::string> per_rank_;
};

/// A save in the background. Dropping the handle does not wait; the context's next save or load
/// does, and so does the end of the program.
class SaveHandle {
 public:
  /// @private
  SaveHandle(Context context, std::shared_ptr<detail::BackgroundSave> save)
      : context_(std::move(context)), save_(std::move(save)) {}

  /// Returns once the checkpoint is in place. All ranks call it, and all throw if the save failed.
  void wait() const;
  /// Returns a function that waits until this process has done its part. That does not communicate,
  /// and reports no error.
  std::function<void()> joiner() const;

 private:
  Context context_;
  std::shared_ptr<detail::BackgroundSave> save_;
};

/// As the save() of a DistTensorMap, but a tied weight is stored once.
void save(const Context& context, const std::filesystem::path& path, const StateDict& state,
          const SaveOptions& options = {});

/// Copies this rank's share of the bytes to host memory, and writes them on a thread. The tensors
/// may change as soon as it returns. It first waits for the context's previous save, and throws
/// that one's error if no SaveHandle::wait() has.
/// @param options As for save(), but without `progress`.
SaveHandle save_async(const Context& context, const std::filesystem::path& path,
                      const StateDict& state, const SaveOptions& options = {});
SaveHandle save_async(const std::filesystem::path& path, const DistTensorMap& tensors,
                      const SaveOptions& options = {});

/// Waits for the context's save in flight, and frees the memory that save_async() keeps for the
/// next. All ranks call it.
void finish_saves(const Context& context);

/// Fills the state's tensors, in any layout, and replaces its values.
/// @return The names that only one side has.
SkippedKeys load_into(const Context& context, const std::filesystem::path& path, StateDict& state,
                      const LoadIntoOptions& options = {});

/// The newest complete checkpoint in `folder`, as rank 0 finds it once the context's save in flight
/// has ended.
std::optional<std::filesystem::path> latest_checkpoint(const Context& context,
                                                       const std::filesystem::path& folder);

namespace detail {

/// save() that stores a tied weight under each of its names, as that of a DistTensorMap does.
void save_each_name(std::string_view op, const Context& context, const std::filesystem::path& path,
                    Format format, const StateDict& state, const SaveOptions& options);

/// inspect() on all ranks, once the save in flight has ended. If it fails on any, all throw.
FileInfo inspect_together(std::string_view op, const Context& context,
                          const std::filesystem::path& path);

}  // namespace detail
}  // namespace stridemesh
