#pragma once

/// @file
/// Fits tensors to a kernel's needs. Nothing here communicates. The templates take dense and
/// sharded tensors, and nest, as in an optional list of SelectedRows.

#include <initializer_list>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include <stridemesh/dense/selected_rows.h>
#include <stridemesh/kernels/registry.h>

namespace stridemesh {

/// Which needs prepare_data may meet. The switches are independent: turning dtype, device or
/// layout off never turns contiguization off.
struct TransformFlag {
  /// Whether it may meet the needs `contiguous`, `dtype`, `device` and `layout`.
  bool contiguous = true;
  bool dtype = true;
  bool device = true;
  bool layout = true;

  /// Lets it only make tensors contiguous.
  static constexpr TransformFlag contiguous_only() { return {true, false, false, false}; }
};

/// A tensor that meets `needs`. For Access::out, a replacement is left uninitialised.
/// @aliases It returns `x` itself if that meets them already, or has no storage.
///
/// @code
/// const sm::DenseTensor column = sm::zeros({3, 2})[{sm::Slice(), 1}];
/// const auto packed = sm::prepare_data(column, {.access = sm::Access::out, .contiguous = true});
/// std::fill_n(packed.data<float>(), 3, 1.0F);
/// sm::write_back(column, packed);
/// assert(sm::item(sm::sum(column)).to<float>() == 3);
/// @endcode
DenseTensor prepare_data(const DenseTensor& x, const ArgNeeds& needs, TransformFlag flag = {});

/// All the arguments of one call, each with its own needs. An input that shares memory with an
/// output is copied, so that the kernel reads it as it was.
std::vector<DenseTensor> prepare_data(std::span<const DenseTensor> args,
                                      std::span<const ArgNeeds> needs, TransformFlag flag = {});

/// Copies what a kernel wrote to `prepared` into `original`, unless they are one tensor.
void write_back(const DenseTensor& original, const DenseTensor& prepared);

// The rest takes dense and sharded tensors, and nests, as in an optional list of SelectedRows.

/// The values meet `needs` and are contiguous whether it asks for that or not. The ids are an
/// input: they are contiguous too, and follow the values to their device.
template <class T>
SelectedRowsOf<T> prepare_data(const SelectedRowsOf<T>& sparse, ArgNeeds needs,
                               TransformFlag flag = {}) {
  needs.contiguous = true;
  const ArgNeeds of_ids{.contiguous = true, .device = needs.device};
  return {prepare_data(sparse.rows(), of_ids, flag), prepare_data(sparse.values(), needs, flag),
          sparse.height()};
}

/// Fits the tensor if there is one, or each tensor of a list.
template <class T>
std::optional<T> prepare_data(const std::optional<T>& x, const ArgNeeds& needs,
                              TransformFlag flag = {}) {
  if (!x) return std::nullopt;
  return prepare_data(*x, needs, flag);
}

template <class T>
std::vector<T> prepare_data(const std::vector<T>& list, const ArgNeeds& needs,
                            TransformFlag flag = {}) {
  std::vector<T> prepared;
  prepared.reserve(list.size());
  for (const T& x : list) prepared.push_back(prepare_data(x, needs, flag));
  return prepared;
}

template <class T>
std::vector<T> prepare_data(std::initializer_list<T> list, const ArgNeeds& needs,
                            TransformFlag flag = {}) {
  return prepare_data(std::vector<T>(list), needs, flag);
}

namespace detail {

/// Throws ValueError unless there are as many of `things` as there are arguments.
void check_one_each(std::string_view op, std::size_t arguments, std::size_t count,
                    std::string_view things);

/// What `needs` asks of a tensor, less what `flag` switches off.
struct Fit {
  DType dtype;
  Device device;
  std::optional<MemoryLayout> order;  ///< Unset: any strides will do.

  Fit(DType own_dtype, Device own_device, MemoryLayout own_layout, const ArgNeeds& needs,
      TransformFlag flag);
};

}  // namespace detail

/// Writes back the values of sparse rows, or a tensor if there is one.
template <class T>
void write_back(const SelectedRowsOf<T>& original, const SelectedRowsOf<T>& prepared) {
  write_back(original.values(), prepared.values());
}

template <class T>
void write_back(const std::optional<T>& original, const std::optional<T>& prepared) {
  detail::check_one_each("write_back", original ? 1 : 0, prepared ? 1 : 0, "prepared ones");
  if (original) write_back(*original, *prepared);
}

/// Of the arguments of one call, it writes those that their needs call outputs.
template <class T>
void write_back(std::span<const std::type_identity_t<T>> args, const std::vector<T>& prepared,
                std::span<const ArgNeeds> needs) {
  detail::check_one_each("write_back", args.size(), prepared.size(), "prepared ones");
  detail::check_one_each("write_back", args.size(), needs.size(), "needs");
  for (std::size_t i = 0; i < args.size(); ++i) {
    if (needs[i].access != Access::in) write_back(args[i], prepared[i]);
  }
}

/// Writes back each tensor of a list.
template <class T>
void write_back(const std::vector<T>& list, const std::vector<T>& prepared) {
  write_back(list, prepared, std::vector(list.size(), ArgNeeds{.access = Access::out}));
}
}  // namespace stridemesh
