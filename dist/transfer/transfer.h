#pragma once

/// @file
/// A move of many named tensors that is planned once and run many times.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/execute/copy_handle.h>
#include <stridemesh/dist/transfer/transfer_side.h>

namespace stridemesh {

/// The options of a Transfer.
struct TransferOptions {
  /// Whether a wanted element that no rank holds is an error. Otherwise it keeps its value, and
  /// unwritten() counts it. It holds if any rank asks for it.
  bool strict = true;
  /// Whether each run compares checksums of every box that goes between two ranks, taken from the
  /// source's memory and from the target's. If any differ, all ranks throw IoError. It holds if any
  /// rank asks for it.
  bool checksums = false;
  /// What errors and traces call the transfer.
  std::string name = "Transfer";
};

/// Copies each element of the sources to the targets of the same name that want it, with a cast if
/// the dtypes differ. It keeps its tensors alive, and records no gradient.
/// @code
/// const sm::DenseTensor last_row = sm::empty({1, 6});
/// sm::Transfer transfer(ctx, {sm::Block{last_row, "x", {4, 6}, {3, 0}}}, {{"x", x}});
/// transfer.run();
/// assert(sm::to_vector<float>(last_row).front() == 18);
/// @endcode
class Transfer {
 public:
  /// Plans the transfer, and writes nothing yet.
  /// @param targets,sources The parts that this rank has, or `{}`.
  /// @communicates Only metadata. All ranks of the context call it.
  /// @throws Error on every rank, if a box is out of range, if shapes or the dtypes of source
  ///     blocks disagree, if a target cannot be written, or if no rank holds a wanted element.
  Transfer(const Context& context, const TransferSide& targets, const TransferSide& sources,
           const TransferOptions& options = {});

  /// Copies the sources' current values. Every source is read as it was before any target is
  /// written, and where targets overlap in memory, the later one wins.
  /// @communicates All ranks of the context call it, and each receives what its targets lack.
  void run() { run(nullptr); }
  /// Starts run() in the background. Ops that write a source or use a target first wait for it.
  CopyHandle start() { return start(nullptr); }

  /// run() and start(), but each rank first calls `check`, which must not communicate. If that
  /// throws on any rank, all throw the error and nothing is written.
  void run(const std::function<void()>& check);
  CopyHandle start(const std::function<void()>& check);

  /// In each run, this rank exchanges bytes_sent() and bytes_received() with others, and moves
  /// bytes_copied() within itself.
  std::int64_t bytes_sent() const;
  std::int64_t bytes_received() const;
  std::int64_t bytes_copied() const;

  /// By name, how many target elements nothing writes, summed over all ranks. It includes every
  /// name that the sources lack.
  const std::map<std::string, std::int64_t>& unwritten() const;
  /// The names of sources that no rank wants, sorted.
  const std::vector<std::string>& unread() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace stridemesh
