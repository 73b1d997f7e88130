#include <chrono>
#include <cstdlib>
#include <memory>
#include <set>

#include <unistd.h>

#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/transport/mpi_launcher.h>
#include <stridemesh/dist/transport/mpi_library.h>
#include <stridemesh/launch/run_threads.h>
#include <stridemesh/launch/startup.h>
#include <stridemesh/transform/generate.h>

#include "families.h"

namespace stridemesh::python {
namespace {

using Timeout = std::optional<Duration>;
using Bytes = std::optional<ByteCount>;
using Switch = std::optional<bool>;

/// The threads that run Python for this thread's run_threads().
thread_local const std::set<unsigned long>* running_ranks = nullptr;

/// Runs Python's signal handlers, which only the main thread does. What they raise ends the wait.
void check_signals() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const WithGil held;
  if (PyErr_CheckSignals() == 0) return;
  if (running_ranks != nullptr) {
    // Those that wait hear of it from the library; these may be busy in Python.
    for (const unsigned long thread : *running_ranks) {
      PyThreadState_SetAsyncExc(thread, PyExc_KeyboardInterrupt);
    }
  }
  throw nb::python_error();
}

ContextOptions context_options(Timeout timeout, Bytes staging_bytes, Switch fingerprints,
                               Switch direct_copies) {
  ContextOptions options;
  if (direct_copies) options.direct_copies = *direct_copies;
  if (fingerprints) options.fingerprints = *fingerprints;
  if (timeout) options.timeout = *timeout;
  if (staging_bytes) options.staging_bytes = staging_bytes->bytes;
  return options;
}

/// A communicator's handle means something only to the MPI library that made it.
int from_mpi4py(const Site& site, nb::handle comm) {
  const nb::object mpi = nb::module_::import_("sys").attr("modules").attr("get")("mpi4py.MPI");
  if (mpi.is_none() || !nb::isinstance(comm, mpi.attr("Comm"))) {
    refuse(site, "an mpi4py communicator", comm);
  }
  if (!nb::bool_(comm) || !nb::isinstance(comm, mpi.attr("Intracomm"))) {
    fail<ValueError>(site.op, site.name, " must be an intracommunicator that this rank is in");
  }
  if (nb::cast<bool>(mpi.attr("Is_finalized")()) || !nb::cast<bool>(mpi.attr("Is_initialized")())) {
    fail<ValueError>(site.op, "MPI is not running");
  }
  if (!detail::mpi_was_started()) {
    fail<ValueError>(site.op, "mpi4py has loaded another MPI library than stridemesh's, which is ",
                     detail::mpi_library().name());
  }
  return nb::cast<int>(comm.attr("py2f")());
}

void read_device(const Site& site, nb::handle device, InitOptions& options) {
  if (const std::optional<DeviceName> name = as_device(device)) {
    options.device = name->type == DeviceType::cpu ? DeviceChoice::cpu : DeviceChoice::cuda;
    options.device_index = name->index;
  } else {
    const int choice = read_choice(site, device, {"auto", "cpu", "cuda", "cuda:N"});
    if (choice != 0) fail<ValueError>(site.op, "the N of 'cuda:N' is a number");
  }
}

/// os.environ is a copy, from which programs make the environments of their children.
void update_os_environ() {
  const nb::object copy = nb::module_::import_("os").attr("environ");
  for (const char* name : detail::kPlaceVariables) {
    if (const char* value = std::getenv(name)) {
      copy[name] = nb::str(value);
    } else {
      copy.attr("pop")(name, nb::none());
    }
  }
}

Context start(nb::handle device, nb::handle comm, nb::handle mpi_comm, Timeout timeout,
              Bytes staging_bytes, Switch fingerprints, bool alone, Switch direct_copies) {
  constexpr std::string_view kOp = "init";
  InitOptions options{
      .context = context_options(timeout, staging_bytes, fingerprints, direct_copies),
      .alone = alone};
  read_device({kOp, "device"}, device, options);
  std::optional<int> ranks;
  if (mpi_comm.is_none() && nb::hasattr(comm, "py2f")) {
    ranks = from_mpi4py({kOp, "comm"}, comm);
  } else {
    options.comm =
        static_cast<CommChoice>(read_choice({kOp, "comm"}, comm, {"auto", "mpi", "nccl"}));
    if (!mpi_comm.is_none()) ranks = from_mpi4py({kOp, "mpi_comm"}, mpi_comm);
  }
  Context context = [&] {
    const WithoutGil released;
    return ranks ? detail::start_on_mpi_handle(*ranks, options) : init(options);
  }();
  update_os_environ();
  return context;
}

nb::list run_ranks(int ranks, nb::handle function, Device device, Timeout timeout,
                   Bytes staging_bytes, Switch fingerprints,
                   const std::optional<std::vector<std::string>>& hosts, Switch direct_copies) {
  if (PyCallable_Check(function.ptr()) == 0) refuse({"run_threads", "fn"}, "a function", function);
  ThreadOptions options{device,
                        context_options(timeout, staging_bytes, fingerprints, direct_copies)};
  if (hosts) options.hosts = *hosts;
  const nb::dict results;
  std::set<unsigned long> threads;  // The GIL guards both.
  const auto run_rank = [&](const Context& context) {
    detail::count_seeds_on_this_thread();
    const WithGil held;
    const nb::object argument = to_python(context);
    threads.insert(PyThread_get_thread_ident());
    PyObject* result = sleep_if_ended(
        [&] { return PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr); });
    threads.erase(PyThread_get_thread_ident());
    if (result == nullptr) throw nb::python_error();
    results[nb::int_(context.rank())] = nb::steal(result);
  };
  {
    const WithoutGil released;
    const std::shared_ptr<void> forget(nullptr, [](void*) { running_ranks = nullptr; });
    running_ranks = &threads;
    run_threads(ranks, run_rank, options);
  }
  nb::list in_order;
  for (int rank = 0; rank < ranks; ++rank) in_order.append(results[nb::int_(rank)]);
  return in_order;
}

}  // namespace

void bind_launch(const Scopes& in) {
  detail::set_interrupt_check(check_signals);
  in.functions.def_with_gil<nb::handle, nb::handle, nb::handle, Timeout, Bytes, Switch, bool,
                            Switch>(
      "init(device: _Device='auto', comm='auto', mpi_comm=None, timeout=None, staging_bytes=None, "
      "fingerprints=None, alone=False, direct_copies=None)",
      R"(
Joins the job that mpirun or `stridemesh launch` has started. Without a launcher, or in a child
process of a rank, the program is a job of one rank. Under torchrun, use
`stridemesh.torch.context()`.
device: Where shards are put: 'cpu', 'cuda', 'cuda:N', or 'auto' to use GPUs where there are
  any.
comm: How GPU memory travels: 'mpi', 'nccl' or 'auto'. An mpi4py communicator may stand here
  too.
mpi_comm: An mpi4py intracommunicator. The context then spans a duplicate of it, and not the
  whole job.
timeout: How long a rank waits for its peers, in seconds or as text such as '30s'. The
  default is `STRIDEMESH_TIMEOUT`, or else 600.
staging_bytes: The most memory for packed messages, in bytes or as text such as '64M'. The
  default is `STRIDEMESH_STAGING_BYTES`, or else 64 MiB, and 512 MiB over NCCL.
fingerprints: Whether ranks check that they run the same op before data moves. It is on by
  default.
alone: Whether to be a job of one rank even under a launcher.
direct_copies: Whether the ranks of a host copy through shared memory. It is on by default.
Returns: This rank's `Context`.
Communicates: All ranks of the job, or of `mpi_comm`, call it together.
CommError: A rank does not join within the timeout.
DeviceError: The device that was asked for is missing.
>>> sm.init(device='cpu', alone=True).world_size
1)",
      start);
  in.functions.def_with_gil<int, nb::handle, Device, Timeout, Bytes, Switch,
                            std::optional<std::vector<std::string>>, Switch>(
      "run_threads(ranks, fn: Callable[[Context], _Result], device='cpu', timeout=None, "
      "staging_bytes=None, fingerprints=None, hosts=None, direct_copies=None) -> list[_Result]",
      R"(
Runs a function on threads of this process, as the ranks of one job. It needs no MPI, which
suits tests.
ranks: The number of ranks.
fn: The function. Each thread calls it with its own `Context`.
device: Where shards are put.
timeout: How long a rank waits for its peers, as in `init()`.
staging_bytes: The most memory for packed messages, as in `init()`.
fingerprints: Whether ranks check that they run the same op, as in `init()`.
hosts: A made-up host name for each rank, to test a job on several hosts.
direct_copies: Whether the ranks of a host copy straight between their shards. It is on by
  default.
Returns: A list of what each rank's call returned, in the order of the ranks. If a rank
  raises, those that wait for it get a `CommError`, and the first error is raised here.
>>> sm.run_threads(3, lambda context: 10 * context.rank)
[0, 10, 20])",
      run_ranks);
}

}  // namespace stridemesh::python
