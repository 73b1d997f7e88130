// Loading this registers a kernel, an op, and an allocator that counts its bytes.

#include <atomic>
#include <cstdlib>

#include <stridemesh/dense/allocator.h>
#include <stridemesh/transform/ops/elementwise.h>

namespace sm = stridemesh;

namespace {

std::atomic<std::size_t> bytes_allocated = 0;

[[gnu::constructor]] void register_plugin() {
  sm::register_op({.name = "plugin_scale",
                   .params = {{"x"}, {"by", sm::ArgType::real, 2}},
                   .composite = [](const sm::OpArgs& args) -> sm::OpResults {
                     return {args.tensor("x") * args.real("by")};
                   }});
  sm::register_kernel({.op = "plugin_answer",
                       .dtypes = {sm::DType::int32},
                       .args = {{.access = sm::Access::out}},
                       .function = [](std::span<const sm::DenseTensor> tensors, auto) {
                         *tensors[0].data<std::int32_t>() = 42;
                       }});
  sm::set_allocator(sm::DeviceType::cpu, [](sm::Device /*device*/, std::size_t bytes) {
    bytes_allocated += bytes;
    return std::shared_ptr<void>(std::malloc(bytes), std::free);
  });
}

}  // namespace

extern "C" std::size_t plugin_bytes_allocated() { return bytes_allocated; }
