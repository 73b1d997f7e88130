// Transfer, on any library's arrays.

#include <array>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stridemesh/dist/transfer/transfer.h>

#include "agreement.h"
#include "docstrings.h"
#include "families.h"
#include "op_scope.h"
#include "pending.h"
#include "transfer_sides.h"

namespace stridemesh::python {
namespace {

using namespace nb::literals;

/// A run in the background. Whoever is about to free its memory may wait for it, on any thread.
struct Flight {
  std::recursive_mutex mutex;
  CopyHandle handle;
  std::vector<std::byte*> addresses;  ///< Of PyTorch's storages, until it has ended.
  std::exception_ptr error;
};

class PythonTransfer {
 public:
  PythonTransfer(std::string op, const Context& context, nb::handle targets, nb::handle sources,
                 nb::handle strict)
      : op_(std::move(op)), context_(context), plan_(make_plan(targets, sources, strict)) {}

  const Transfer& plan() const { return plan_; }

  void run() {
    finish_flight();
    with_memory(false, [&](const std::function<void()>& check) { plan_.run(check); });
  }

  Pending<CopyHandle> start(nb::handle self) {
    finish_flight();
    if (!std::exchange(guards_storages_, true)) guard_storages(self);
    const auto flight = std::make_shared<Flight>();
    flight->addresses = memory_.addresses();
    Pending handle(CopyHandle(detail::MoveWaiter{[this, flight, kept = share(nb::borrow(self))] {
      wait_for(*flight);
      if (flight->error) std::rethrow_exception(flight->error);
    }}));
    // It is the storages that are kept alive and guarded.
    with_memory(true,
                [&](const std::function<void()>& check) { flight->handle = plan_.start(check); });
    flight_ = flight;
    return handle;
  }

  /// What the run threw is left for its handle.
  void finish_flight() const {
    const std::shared_ptr<Flight> flight = flight_.lock();
    if (!flight) return;
    const WithoutGil released;
    wait_for(*flight);
  }

  std::string describe() const {
    return concat("Transfer(targets=", counts_[0], ", sources=", counts_[1],
                  ", bytes_sent=", plan_.bytes_sent(), ", bytes_received=", plan_.bytes_received(),
                  ", bytes_copied=", plan_.bytes_copied(), ", unwritten=", plan_.unwritten().size(),
                  ", unread=", plan_.unread().size(), ")");
  }

 private:
  Transfer make_plan(nb::handle targets, nb::handle sources, nb::handle strict) {
    TransferSide written;
    TransferSide read;
    TransferOptions options{.name = op_};
    agree_with_gil(op_, context_, [&] {
      options.strict = convert<bool>(op_, "strict", strict);
      written = read_side(op_, targets, &memory_, true);
      read = read_side(op_, sources, &memory_, false);
    });
    counts_ = {written.entries().size(), read.entries().size()};
    const WithoutGil released;
    return {context_, written, read, options};
  }

  template <class Run>
  void with_memory(bool is_exact, const Run& run_after) {
    const std::function<void()> check =
        attempt(op_, context_, [&] { memory_.before_run(is_exact); });
    try {
      const WithoutGil released;
      run_after(check);
    } catch (const std::exception&) {
      memory_.after_run();
      throw;
    }
    memory_.after_run();
  }

  void guard_storages(nb::handle self) const {
    const nb::list storages = memory_.torch_storages();
    if (storages.empty()) return;
    nb::module_::import_("stridemesh._torch_flights").attr("guard")(storages, self);
  }

  /// Without the GIL.
  void wait_for(Flight& flight) const {
    const std::lock_guard lock(flight.mutex);
    try {
      flight.handle.wait();
      if (flight.addresses.empty() || Py_IsInitialized() == 0) return;
      const WithGil held;
      if (flight.addresses != memory_.addresses()) {
        fail<ValueError>(op_, "PyTorch has moved a tensor's memory during the run, as resize_() ",
                         "does, so values may be lost; call wait() first");
      }
    } catch (const Error&) {
      flight.error = std::current_exception();
      flight.handle = {};
    }
    flight.addresses.clear();
  }

  std::string op_;
  Context context_;
  WatchedMemory memory_;
  std::array<std::size_t, 2> counts_{};  // Of targets and of sources.
  Transfer plan_;
  bool guards_storages_ = false;
  std::weak_ptr<Flight> flight_;
};

template <class Result>
void bind_figure(const Scope& own, std::string_view name, const char* doc,
                 Result (Transfer::*figure)() const) {
  own.property<PythonTransfer>(
      name, doc, [figure](const PythonTransfer& transfer) { return (transfer.plan().*figure)(); });
}

}  // namespace

void bind_transfers(const Scopes& in) {
  nb::class_<PythonTransfer> type(in.module, "Transfer", nb::is_weak_referenceable(),
                                  docstring(R"(
A move of many named tensors that is planned once and run many times.

Each element of the sources goes to the targets of the same name that want it, with a cast if
the dtypes differ. The constructor only plans. No gradient flows through a transfer.
ctx: The context whose ranks take part.
targets: What this rank wants: a dict of DistTensors, a list of Blocks, or None. In a dict,
  a plain array is a replica of the whole tensor.
sources: What this rank has, in the same forms. Where several have an element, they are
  taken to be equal.
strict: Whether a wanted element that no rank has is an error. Otherwise it keeps its value.
Aliases: It uses the memory of its arguments, and keeps that alive.
Communicates: All ranks of the context make it together, and exchange descriptions of their
  tensors.
ValueError: The sides do not fit, or a target is read-only. All ranks raise it.
TypeError: An entry would have to be copied, as a list would. All ranks raise it.
>>> model = {'w': sm.arange(4, mesh, 'S0')}
>>> middle = np.zeros(2)
>>> transfer = sm.Transfer(ctx, [sm.Block(middle, 'w', shape=(4,), offset=(1,))], model)
>>> transfer.run()
>>> middle
array([1., 2.]))")
                                      .c_str());
  type.def(
      "__init__",
      [](PythonTransfer* self, nb::handle context, nb::handle targets, nb::handle sources,
         nb::handle strict) {
        const std::string op = "Transfer";
        OpScope::run(true, [&] {
          new (self)
              PythonTransfer(op, convert<Context>(op, "ctx", context), targets, sources, strict);
          return nb::none();
        });
      },
      nb::sig("def __init__(self, ctx: Context, targets: _Side, sources: _Side, *, "
              "strict: bool = True) -> None"),
      "ctx"_a.none(), "targets"_a.none(), "sources"_a.none(), nb::kw_only(),
      "strict"_a.none() = true, "Plans the transfer. The class describes the arguments.");

  const Scope own{type};
  own.def_with_gil<PythonTransfer>("run",
                                   R"(
Copies the current values of the sources into the targets. Every source is read as it was before
any target is written, and where targets overlap, the later one wins.
Communicates: All ranks of the context call it. Each receives what its targets lack.
ValueError: PyTorch has freed or replaced a tensor's memory. All ranks raise it, and nothing
  is written.
>>> whole = np.zeros(4)
>>> sm.Transfer(ctx, {'w': whole}, {'w': sm.arange(4, mesh, 'S0')}).run()
>>> whole
array([0., 1., 2., 3.]))",
                                   [](PythonTransfer& transfer) { transfer.run(); });
  own.def_with_gil<nb::handle>(
      "start",
      R"(
Starts `run()` in the background. Ops of stridemesh that write a source or use a target first
wait for it. Other libraries must do neither until `wait()` has returned.
Returns: A `CopyHandle`, whose `wait()` raises what the run raised.
Communicates: All ranks of the context call it.
>>> whole = np.zeros(4)
>>> handle = sm.Transfer(ctx, {'w': whole}, {'w': sm.arange(4, mesh, 'S0')}).start()
>>> handle.wait()
>>> whole
array([0., 1., 2., 3.]))",
      [](nb::handle self) {
        return read(As<PythonTransfer>(), {"start", "self"}, self).start(self);
      });
  bind_figure(own, "bytes_sent", "The bytes that this rank sends to others in each run.",
              &Transfer::bytes_sent);
  bind_figure(own, "bytes_received", "The bytes that this rank receives from others in each run.",
              &Transfer::bytes_received);
  bind_figure(own, "bytes_copied", "The bytes that this rank copies within itself in each run.",
              &Transfer::bytes_copied);
  bind_figure(own, "unwritten",
              "By name, how many target elements nothing writes, summed over all ranks.",
              &Transfer::unwritten);
  bind_figure(own, "unread", "The names of sources that no rank wants, sorted.", &Transfer::unread);
  own.def_with_gil<PythonTransfer>("__repr__", "", std::mem_fn(&PythonTransfer::describe));

  const Scope bridge{in.module.def_submodule("_bridge")};
  bridge.def_with_gil<std::string, Context, nb::handle, nb::handle, nb::handle>(
      "plan(op, ctx, targets, sources, strict)", "A Transfer that errors call `op`.",
      [](const std::string& op, const Context& context, nb::handle targets, nb::handle sources,
         nb::handle strict) { return PythonTransfer(op, context, targets, sources, strict); });
  bridge.def_with_gil<PythonTransfer>("finish_flight(transfer)", "",
                                      std::mem_fn(&PythonTransfer::finish_flight));
}

}  // namespace stridemesh::python
