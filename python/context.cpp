// Contexts, devices, and the guards that `with` takes.

#include <functional>
#include <memory>

#include <stridemesh/dist/execute/context.h>
#include <stridemesh/transform/indexing/keys.h>

#include "docstrings.h"
#include "families.h"
#include "torch_cuda.h"

namespace stridemesh::python {
namespace {

/// Keeps a C++ guard alive for the length of a `with` block.
struct Guard {
  std::function<std::shared_ptr<void>()> make;
  std::vector<std::shared_ptr<void>> entered = {};
};

void bind_guards(const Scopes& in) {
  const Scope own{nb::class_<Guard>(in.module, "Guard",
                                    docstring(R"(
A context manager that keeps a setting for the length of a `with` block. `no_communication()`,
`unchecked_indices()` and `use_stream()` return one.
>>> with sm.unchecked_indices():
...     print(sm.arange(3)[[1, 9]].tolist())
[1, 0])")
                                        .c_str())};
  own.def_metadata<Guard>("__enter__", "",
                          [](Guard& guard) { guard.entered.push_back(guard.make()); });
  own.def_metadata<Guard, nb::handle, nb::handle, nb::handle>(
      "__exit__(self, kind, error, traceback)", "",
      [](Guard& guard, nb::handle, nb::handle, nb::handle) {
        if (!guard.entered.empty()) guard.entered.pop_back();
      });

  in.functions.def_with_gil<Context>(
      "no_communication(ctx)",
      R"(
Forbids ops to move tensor data between ranks, to prove that a piece of code is local. The small
messages with which ranks check each other are still allowed.
ctx: The context whose ops are restricted.
Returns: A context manager. Inside it, an op that would move data raises ValueError on all
  its ranks.
>>> x = sm.arange(4, mesh, 'S0')
>>> with sm.no_communication(ctx):
...     y = x[::-1] * 2
>>> y.tolist()
[6, 4, 2, 0])",
      [](const Context& context) {
        return Guard{[context] { return std::make_shared<NoCommunication>(context); }};
      });
  in.module.def(
      "unchecked_indices",
      [] { return Guard{[] { return std::make_shared<UncheckedIndices>(); }}; },
      docstring(R"(
Skips the check that indices are in range, which would wait for a GPU and for other ranks. A bad
index then reads zeros and writes nothing. All ranks of a mesh must choose alike.
Returns: A context manager, which applies to the calling thread.
>>> with sm.unchecked_indices():
...     print(sm.arange(3)[[1, 9]].tolist())
[1, 0])")
          .c_str());
  in.functions.def_with_gil<Device, std::uint64_t>(
      "use_stream(device, stream)",
      R"(
Sends the calling thread's work on a GPU to a CUDA stream of your own.
device: The GPU.
stream: The address of the stream, such as the `cuda_stream` of a PyTorch stream. 0 is the
  default one.
Returns: A context manager, at whose end the earlier stream is used again.
>>> if sm.device_count('cuda') > 0:
...     with sm.use_stream('cuda:0', 0):
...         x = sm.ones(4, device='cuda:0'))",
      [](Device device, std::uint64_t address) {
        auto* stream = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
        return Guard{[=] { return std::make_shared<ChosenStream>(device, stream); }};
      });
}

void bind_stats(const Scopes& in) {
  nb::class_<Stats> type(in.module, "Stats",
                         docstring(R"(
Counts the tensor data and the indices that one rank has exchanged with others. Small messages
of metadata are not counted. `Context.stats()` returns one.
>>> ctx.reset_stats()
>>> whole = sm.zeros(100, mesh, 'S0').gather()
>>> ctx.stats().bytes_received
200)")
                             .c_str());
  type.def_ro("bytes_sent", &Stats::bytes_sent, "The bytes that it has sent to other ranks.")
      .def_ro("bytes_received", &Stats::bytes_received, "The bytes that it has received from them.")
      .def_ro("bytes_sent_off_host", &Stats::bytes_sent_off_host,
              "The part of `bytes_sent` that went to other hosts.")
      .def_ro("messages", &Stats::messages, "The number of messages that it has sent.")
      .def_ro("peak_staging_bytes", &Stats::peak_staging_bytes,
              "The most memory that its packed messages have taken at one time.");
  Scope{type}.def_with_gil<Stats>("__repr__", "", [](const Stats& stats) {
    return concat("Stats(bytes_sent=", stats.bytes_sent, ", bytes_received=", stats.bytes_received,
                  ", bytes_sent_off_host=", stats.bytes_sent_off_host,
                  ", messages=", stats.messages, ", peak_staging_bytes=", stats.peak_staging_bytes,
                  ")");
  });
}

}  // namespace

void bind_context(const Scopes& in) {
  bind_stats(in);
  const Scope own{nb::class_<Context>(in.module, "Context", nb::is_weak_referenceable(),
                                      docstring(R"(
One rank's place in a job, through which it communicates. Get one from `init()`, `run_threads()`
or `stridemesh.torch.context()`. Only one thread at a time may communicate through it.
>>> ctx.rank, ctx.world_size
(0, 2))")
                                          .c_str())};
  own.property<Context>("rank", "The number of this rank, from 0 to `world_size - 1`.",
                        std::mem_fn(&Context::rank));
  own.property<Context>("world_size", "The number of ranks in the context.",
                        std::mem_fn(&Context::world_size));
  own.property<Context>("device", "The device on which this rank's new shards are put.",
                        std::mem_fn(&Context::device));
  own.property<Context>("comm_name",
                        "The name of the transport, such as 'threads', 'mpi', 'gloo' or 'nccl'.",
                        std::mem_fn(&Context::comm_name));
  own.property<Context>("timeout",
                        "How many seconds a rank waits for its peers before it raises `CommError`.",
                        [](const Context& c) { return c.options().timeout.count(); });
  own.property<Context>("staging_bytes",
                        "The most memory that a rank takes for packed messages, in bytes.",
                        [](const Context& c) { return c.options().staging_bytes; });
  own.property<Context>("fingerprints", "Whether ranks check that they are running the same op.",
                        [](const Context& c) { return c.options().fingerprints; });
  own.property<Context>("direct_copies", "Whether the ranks of a host copy through shared memory.",
                        [](const Context& c) { return c.options().direct_copies; });
  own.def<Context>("stats", R"(
Returns this rank's traffic since the start, or since `reset_stats()`.
Returns: A `Stats` with the counters as they are now.
Communicates: Nothing.
>>> ctx.reset_stats()
>>> whole = sm.zeros(100, mesh, 'S0').gather()
>>> ctx.stats().bytes_sent
200)",
                   std::mem_fn(&Context::stats));
  own.def<Context>("reset_stats", R"(
Sets this rank's counters of traffic to 0. It does not communicate.
>>> ctx.reset_stats()
>>> ctx.stats().messages
0)",
                   std::mem_fn(&Context::reset_stats));
  own.def<Context>("barrier", R"(
Waits until every rank of the context has called it.
Communicates: All ranks of the context call it.
CommError: A rank has died, has called another op, or has not come within the timeout.
>>> ctx.barrier())",
                   std::mem_fn(&Context::barrier));
  own.def_with_gil<Context>("__repr__", "", [](const Context& c) {
    return concat("Context(rank ", c.rank(), " of ", c.world_size(), ", ", c.device(), ", ",
                  c.comm_name(), ")");
  });
  bind_equality<Context>(std::mem_fn(&Context::rank));

  bind_guards(in);
  in.functions.def<Device>("device_count(device='cuda')", R"(
Returns how many devices of a type this process can use.
device: The type, 'cuda' or 'cpu'.
Returns: The number of such devices. For 'cuda' it is 0 where there is no GPU or no driver.
>>> sm.device_count('cpu')
1)",
                           [](Device device) { return device_count(device.type); });
  in.functions.def<Device>("synchronize(device)",
                           R"(
Waits for the work that is queued on the calling thread's current stream of a device.
device: The device. On the CPU there is nothing to wait for.
DeviceError: The device is missing, or its work has failed.
>>> sm.synchronize('cpu'))",
                           synchronize);
  in.functions.def<Device>("release_cached_memory(device='cpu')",
                           R"(
Gives the unused blocks of a device's memory pool back to the system. Live tensors are not
affected.
device: The device whose pool is emptied.
>>> sm.release_cached_memory())",
                           release_cached_memory);
}

}  // namespace stridemesh::python
