#include <cstring>

#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/checksum.h>
#include <stridemesh/kernels/combine.h>
#include <stridemesh/kernels/loop_plan.h>

namespace stridemesh::detail {
namespace {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;
using Pointers = std::array<std::byte*, kMaxOperands>;
using Step = void (*)(const Pointers&);

template <class T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void store(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

template <class Body>
void walk(const LoopPlan& plan, std::size_t level, Pointers at, const Body& body) {
  const LoopPlan::Loop& loop = plan.loops[level];
  for (std::int64_t i = 0; i < loop.size; ++i) {
    Pointers here{};
    for (int k = 0; k < plan.operands; ++k) here[k] = at[k] + i * loop.strides[k];
    if (level == 0) {
      body(here);
    } else {
      walk(plan, level - 1, here, body);
    }
  }
}

template <class Body>
void walk(const LoopPlan& plan, const Body& body) {
  walk(plan, plan.loops.size() - 1, plan.data, body);
}

void copy_kernel(Tensors tensors, Attributes /*attributes*/) {
  CopyPlan plan = plan_copy(tensors[0], tensors[1]);
  std::int64_t bytes = plan.element_bytes[0];
  if (plan.kind == CopyClass::runs) bytes *= std::exchange(plan.loops[0].size, 1);
  if (bytes > 0) walk(plan, [&](const Pointers& at) { std::memcpy(at[0], at[1], bytes); });
}

void cast_kernel(Tensors tensors, Attributes /*attributes*/) {
  walk(plan_loops(tensors), visit_dtype(tensors[0].dtype(), [&]<class To>(To) {
         return visit_dtype(tensors[1].dtype(), []<class From>(From) -> Step {
           return [](const Pointers& at) { store(at[0], convert<To>(load<From>(at[1]))); };
         });
       }));
}

void fill_kernel(Tensors tensors, Attributes attributes) {
  const std::int64_t bytes = element_size(tensors[0].dtype());
  walk(plan_loops(tensors),
       [&](const Pointers& at) { std::memcpy(at[0], attributes[0].data(), bytes); });
}

void combine_kernel(Tensors tensors, Attributes attributes) {
  const auto op = static_cast<std::size_t>(attributes[0].to<int>());
  walk(plan_loops(tensors), visit_dtype(tensors[0].dtype(), [&]<class T>(T) {
         return boost::mp11::mp_with_index<4>(op, []<class Op>(Op) -> Step {
           return [](const Pointers& at) {
             store(at[0],
                   combine<static_cast<ReduceOp>(Op::value)>(load<T>(at[1]), load<T>(at[2])));
           };
         });
       }));
}

void checksum_kernel(Tensors tensors, Attributes /*attributes*/) {
  const std::byte* bytes = tensors[0].raw_data();
  const std::int64_t count = tensors[0].nbytes();
  std::uint64_t sum = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    sum += checksum_term(i, static_cast<std::uint8_t>(bytes[i]));
  }
  store(tensors[1].raw_data(), sum);
}

}  // namespace

std::vector<Kernel> cpu_kernels() {
  return builtin_kernels(DeviceType::cpu,
                         {copy_kernel, cast_kernel, fill_kernel, combine_kernel, checksum_kernel});
}

}  // namespace stridemesh::detail
