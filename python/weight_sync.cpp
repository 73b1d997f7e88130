// Publisher and Subscriber, on any library's arrays.

#include <cstring>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <stridemesh/dist/weight_sync/publisher.h>
#include <stridemesh/dist/weight_sync/subscriber.h>

#include "agreement.h"
#include "docstrings.h"
#include "families.h"
#include "op_scope.h"
#include "quantize.h"
#include "transfer_sides.h"

namespace stridemesh::python {
namespace {

using namespace nb::literals;

using MaybeSeconds = std::optional<Duration>;

std::string ticket_from(std::string_view op, nb::handle ticket) {
  return ticket.is_none() ? "" : convert<std::filesystem::path>(op, "ticket", ticket).native();
}

/// The GIL guards it, and a call releases the GIL.
class OneCallAtATime {
 public:
  [[nodiscard]] std::shared_ptr<void> enter(std::string_view op) {
    if (is_busy_) fail<ValueError>(op, "another call on this object has not returned yet");
    is_busy_ = true;
    return {nullptr, [this](void*) { is_busy_ = false; }};
  }

 private:
  bool is_busy_ = false;
};

class PythonPublisher {
 public:
  PythonPublisher(const Context& context, nb::handle sources,
                  const std::function<PublisherOptions()>& read_options)
      : context_(context), publisher_(start(sources, read_options)) {}

  const Publisher& publisher() const { return publisher_; }

  template <class Call>
  auto without_gil(std::string_view op, const Call& call) {
    const std::shared_ptr<void> turn = calls_.enter(op);
    const WithoutGil released;
    return call(publisher_);
  }

  int publish(nb::handle version, nb::handle sources) {
    constexpr std::string_view kOp = "publish";
    const std::shared_ptr<void> turn = calls_.enter(kOp);
    std::optional<Int> number;
    const std::function<void()> check = attempt(kOp, context_, [&] {
      number = convert<std::optional<Int>>(kOp, "version", version);
      if (sources.is_none()) return memory_.before_run(false);
      WatchedMemory memory;
      publisher_.set_sources(read_side(kOp, sources, &memory, false));
      memory_ = std::move(memory);
    });
    const WithoutGil released;
    return publisher_.publish(number, check);
  }

  void close() {
    without_gil("close", std::mem_fn(&Publisher::close));
    memory_ = {};
  }

 private:
  Publisher start(nb::handle sources, const std::function<PublisherOptions()>& read_options) {
    PublisherOptions options;
    TransferSide side;
    agree_with_gil("Publisher", context_, [&] {
      options = read_options();
      side = read_side("Publisher", sources, &memory_, false);
    });
    const WithoutGil released;
    return {context_, side, options};
  }

  Context context_;
  OneCallAtATime calls_;
  WatchedMemory memory_;
  Publisher publisher_;
};

class PythonSubscriber {
 public:
  using ReadOptions = std::function<std::pair<std::string, SubscriberOptions>()>;

  PythonSubscriber(const Context& context, nb::handle targets, const ReadOptions& read_options)
      : context_(context), subscriber_(start(targets, read_options)) {}
  // The subscriber has its address.
  PythonSubscriber(const PythonSubscriber&) = delete;
  PythonSubscriber& operator=(const PythonSubscriber&) = delete;
  ~PythonSubscriber() = default;

  const Subscriber& subscriber() const { return subscriber_; }

  Int pull(nb::handle version, nb::handle timeout, nb::handle targets) {
    constexpr std::string_view kOp = "pull";
    const std::shared_ptr<void> turn = calls_.enter(kOp);
    std::optional<Int> least;
    MaybeSeconds limit;
    agree_with_gil(kOp, context_, [&] {
      least = convert<std::optional<Int>>(kOp, "version", version);
      limit = convert<MaybeSeconds>(kOp, "timeout", timeout);
      if (!targets.is_none()) subscriber_.set_targets(chooser_of(kOp, targets));
    });
    const auto check = [&] {
      const WithGil held;
      if (const auto failure = attempt(kOp, context_, [&] { memory_.before_run(false); }))
        failure();
    };
    const std::int64_t copies = subscriber_.copies();
    const auto tell_autograd = [&] {
      if (subscriber_.copies() != copies) memory_.after_run();
    };
    Int result = 0;
    try {
      const WithoutGil released;
      result = subscriber_.pull(least, limit, check);
    } catch (const std::exception&) {
      tell_autograd();
      throw;
    }
    tell_autograd();
    return result;
  }

  void close() {
    const std::shared_ptr<void> turn = calls_.enter("close");
    const WithoutGil released;
    subscriber_.close();
  }

 private:
  TransferSide watch_targets(std::string_view op, nb::handle targets) {
    WatchedMemory memory;
    TransferSide side = read_side(op, targets, &memory, true);
    memory_ = std::move(memory);
    return side;
  }

  Subscriber::Targets chooser_of(std::string_view op, nb::handle targets) {
    if (PyCallable_Check(targets.ptr()) == 0) {
      return [side = watch_targets(op, targets)](const Listing&) { return side; };
    }
    return [this, op, function = share(nb::borrow(targets))](const Listing& listing) {
      const WithGil held;
      const nb::object chosen = (*function)(to_python(listing));
      TransferSide side;
      if (const auto failure = attempt(op, context_, [&] { side = watch_targets(op, chosen); })) {
        failure();
      }
      return side;
    };
  }

  Subscriber start(nb::handle targets, const ReadOptions& read_options) {
    std::pair<std::string, SubscriberOptions> given;
    Subscriber::Targets chooser;
    agree_with_gil("Subscriber", context_, [&] {
      given = read_options();
      chooser = chooser_of("Subscriber", targets);
    });
    const WithoutGil released;
    return {context_, given.first, std::move(chooser), given.second};
  }

  Context context_;
  OneCallAtATime calls_;
  WatchedMemory memory_;
  Subscriber subscriber_;
};

void bind_pull_error(nb::module_& module) {
  nb::dict members;
  members["is_whole"] = true;
  const nb::object type =
      nb::steal(PyErr_NewExceptionWithDoc("stridemesh._core.PullError",
                                          docstring(R"(
The trainer is gone, is late, or has no such version. The context and the `Subscriber` stay
usable.

Its attribute `is_whole` says whether the targets still hold one version. If they do not, use
them only after a later pull has succeeded.
>>> job, received = sm.init(alone=True), np.zeros(3)
>>> out = sm.Publisher(job, {'w': np.ones(3)})
>>> weights = sm.Subscriber(job, out.ticket, {'w': received})
>>> try:
...     weights.pull(version=5, timeout=0.01)
... except sm.PullError as error:
...     print(error.is_whole)
True
>>> out.close())")
                                              .c_str(),
                                          module.attr("CommError").ptr(), members.ptr()));
  module.attr("PullError") = type;
  const auto translate = [](const std::exception_ptr& thrown, void* payload) {
    try {
      std::rethrow_exception(thrown);
    } catch (const PullError& error) {
      const nb::handle kind(static_cast<PyObject*>(payload));
      const nb::object raised = kind(to_python(std::string(error.what())));
      raised.attr("is_whole") = error.is_whole;
      PyErr_SetObject(kind.ptr(), raised.ptr());
    }
  };
  nb::register_exception_translator(translate, type.ptr());
}

/// `with` closes it.
template <class Self>
void bind_closing(const Scope& own, const char* doc) {
  own.def_with_gil<Self>("close", doc, [](Self& self) { self.close(); });
  own.def_with_gil<nb::handle>("__enter__(self) -> Self", "",
                               [](nb::handle self) { return nb::borrow(self); });
  own.def_with_gil<Self, nb::handle, nb::handle, nb::handle>(
      "__exit__(self, kind, error, traceback)", "",
      [](Self& self, nb::handle, nb::handle, nb::handle) { self.close(); });
}

void bind_publisher(nb::module_& module) {
  using Self = PythonPublisher;
  nb::class_<Self> type(module, "Publisher", nb::is_weak_referenceable(),
                        docstring(R"(
Offers versions of this job's weights to the Subscribers of other jobs. It listens from the
start, and threads of its own serve the engines. A `with` block closes it.

Peers must know the ticket's secret, but the bytes are not encrypted.
ctx: The context of the trainer.
sources: The weights, in the forms that a `Transfer` takes.
ticket: The path at which rank 0 writes the ticket, a file with the address and the secret.
  The text of an earlier ticket in its place uses that address and secret again.
address: The interface, host name or address to listen on. By default only this host can
  connect.
live: Whether engines read the sources themselves while `publish()` waits, so that no
  snapshot is made.
deadline: With `live`, how many seconds `publish()` waits for engines.
snapshots: The most copies of the weights. One more is made only while engines are reading
  all others.
quantize: Rules as for `quantize()`. Engines then get the narrow tensors and their scales.
checksums: Whether to verify each pull.
deltas: Whether only changed bytes travel between hosts. Both ends then keep a copy of the
  last pull.
ucx: Whether to use UCX between hosts if the engine asks for it too. UCX authenticates
  nobody.
nccl: Whether GPU memory travels over NCCL. By default it does only with `live`.
cuda_ipc: With `live`, whether engines on this host may open the trainer's GPU memory.
timeout: How many seconds to wait for an engine that is silent during a pull, by default the
  context's.
Aliases: It keeps the sources alive, and reads them at each `publish()`.
Communicates: All ranks of the context make it, and call its methods together.
ValueError: The sources or options do not fit, or a running Publisher owns the ticket's
  path.
>>> job, received = sm.init(alone=True), np.zeros(3)
>>> with sm.Publisher(job, {'w': np.ones(3)}, 'weights.ticket') as out:
...     missed = out.publish(version=7)
...     print(sm.Subscriber(job, 'weights.ticket', {'w': received}).pull(), received)
7 [1. 1. 1.])")
                            .c_str());
  type.def(
      "__init__",
      [](Self* self, nb::handle context, nb::handle sources, nb::handle ticket, nb::handle address,
         nb::handle live, nb::handle deadline, nb::handle snapshots, nb::handle quantize,
         nb::handle checksums, nb::handle deltas, nb::handle ucx, nb::handle nccl,
         nb::handle cuda_ipc, nb::handle timeout) {
        constexpr std::string_view kOp = "Publisher";
        const auto read_options = [&] {
          return PublisherOptions{
              ticket_from(kOp, ticket),
              convert<std::optional<std::string>>(kOp, "address", address).value_or(""),
              convert<bool>(kOp, "live", live),
              convert<Duration>(kOp, "deadline", deadline),
              convert<int>(kOp, "snapshots", snapshots),
              convert<QuantizeRules>(kOp, "quantize", quantize),
              convert<bool>(kOp, "checksums", checksums),
              convert<bool>(kOp, "deltas", deltas),
              convert<bool>(kOp, "ucx", ucx),
              convert<std::optional<bool>>(kOp, "nccl", nccl),
              convert<bool>(kOp, "cuda_ipc", cuda_ipc),
              convert<MaybeSeconds>(kOp, "timeout", timeout)};
        };
        OpScope::run(true, [&] {
          new (self) Self(convert<Context>(kOp, "ctx", context), sources, read_options);
          return nb::none();
        });
      },
      nb::sig(
          "def __init__(self, ctx: Context, sources: _Side, "
          "ticket: str | PathLike[str] | None = None, *, address: str | None = None, "
          "live: bool = False, deadline: _Duration = 60.0, snapshots: int = 2, "
          "quantize: Mapping[str, TensorFP8 | ChannelFP8 | BlockFP8 | _DType] | None = None, "
          "checksums: bool = False, deltas: bool = False, ucx: bool = False, "
          "nccl: bool | None = None, cuda_ipc: bool = False, timeout: _Duration | None = None) -> "
          "None"),
      "ctx"_a.none(), "sources"_a.none(), "ticket"_a.none() = nb::none(), nb::kw_only(),
      "address"_a.none() = nb::none(), "live"_a.none() = false, "deadline"_a.none() = 60.0,
      "snapshots"_a.none() = 2, "quantize"_a.none() = nb::none(), "checksums"_a.none() = false,
      "deltas"_a.none() = false, "ucx"_a.none() = false, "nccl"_a.none() = nb::none(),
      "cuda_ipc"_a.none() = false, "timeout"_a.none() = nb::none(),
      "Starts to listen, and writes the ticket. The class describes the arguments.");

  const Scope own{type};
  own.def_with_gil<Self, nb::handle, nb::handle>(
      "publish(self, version: SupportsIndex | None=None, sources: _Side=None)",
      R"(
Offers the current values of the sources as a new version, and returns once they may change
again. Unless the Publisher is `live`, it copies them to a snapshot and waits for no engine.
version: A number above the last version, by default the next one.
sources: New sources. Engines plan again only if more than their addresses differs.
Returns: The number of engines that missed the deadline.
Communicates: All ranks of the trainer call it.
ValueError: The version is not above the last, or PyTorch has freed a source.
>>> job, received = sm.init(alone=True), np.zeros(3)
>>> out = sm.Publisher(job, {'w': np.ones(3)})
>>> weights = sm.Subscriber(job, out.ticket, {'w': received})
>>> out.publish(version=7), weights.pull()
(0, 7)
>>> out.close())",
      [](Self& self, nb::handle version, nb::handle sources) {
        return self.publish(version, sources);
      });
  own.def_with_gil<Self, int, MaybeSeconds>("wait_for_engines(self, count=1, timeout=None)",
                                            R"(
Waits until enough engines are connected, or until the time is up.
count: How many engines to wait for.
timeout: The most seconds to wait.
Returns: The number of engines that are connected.
Communicates: All ranks of the trainer call it.
>>> job, received = sm.init(alone=True), np.zeros(3)
>>> out = sm.Publisher(job, {'w': np.ones(3)})
>>> weights = sm.Subscriber(job, out.ticket, {'w': received})
>>> out.wait_for_engines(1, timeout=30)
1
>>> out.close())",
                                            [](Self& self, int count, MaybeSeconds timeout) {
                                              return self.without_gil(
                                                  "wait_for_engines", [&](Publisher& out) {
                                                    return out.wait_for_engines(count, timeout);
                                                  });
                                            });
  own.def_with_gil<Self, MaybeSeconds>(
      "wait_for_pulls(self, timeout=None)",
      R"(
Waits until every connected engine has the last version, or until the time is up. A trainer
calls it before it ends.
timeout: The most seconds to wait.
Returns: The number of connected engines that still lack the last version.
Communicates: All ranks of the trainer call it.
>>> job, received = sm.init(alone=True), np.zeros(3)
>>> out = sm.Publisher(job, {'w': np.ones(3)})
>>> weights = sm.Subscriber(job, out.ticket, {'w': received})
>>> missed, version = out.publish(), weights.pull()
>>> out.wait_for_pulls(timeout=30)
0
>>> out.close())",
      [](Self& self, MaybeSeconds timeout) {
        return self.without_gil("wait_for_pulls",
                                [&](Publisher& out) { return out.wait_for_pulls(timeout); });
      });
  own.property<Self>(
      "ticket",
      "The text of the ticket, which a `Subscriber` takes in place of its path. It holds the "
      "secret.",
      [](const Self& self) { return self.publisher().ticket(); });
  own.property<Self>("version", "The number of the last version that was published, or None.",
                     [](const Self& self) { return self.publisher().version(); });
  own.property<Self>("snapshot_bytes", "The memory that this rank's snapshots take now, in bytes.",
                     [](const Self& self) { return self.publisher().snapshot_bytes(); });
  bind_closing<Self>(own, R"(
Disconnects all engines at once, frees the snapshots, and removes the ticket's file if that is
still its own. It does not wait for pulls.
>>> sm.Publisher(sm.init(alone=True), {'w': np.ones(3)}, 'weights.ticket').close()
>>> import os
>>> os.path.exists('weights.ticket')
False)");
}

template <class Result>
void bind_subscriber_state(const Scope& own, std::string_view name, const char* doc,
                           Result (Subscriber::*state)() const) {
  own.property<PythonSubscriber>(
      name, doc, [state](const PythonSubscriber& self) { return (self.subscriber().*state)(); });
}

void bind_subscriber(nb::module_& module) {
  const Scope tensor{nb::class_<PublishedTensor>(module, "PublishedTensor",
                                                 docstring(R"(
The shape and dtype of what a `Publisher` offers under one name, as `Subscriber.published` lists
it.
>>> job, received = sm.init(alone=True), np.zeros(3)
>>> out = sm.Publisher(job, {'w': np.ones(3)})
>>> weights = sm.Subscriber(job, out.ticket, {'w': received})
>>> weights.published['w'].shape
(3,)
>>> out.close())")
                                                     .c_str())};
  tensor.property<PublishedTensor>("shape", "The global shape of the published tensor.",
                                   [](const PublishedTensor& x) { return x.shape; });
  tensor.property<PublishedTensor>("dtype", "The dtype in which the tensor is published.",
                                   [](const PublishedTensor& x) { return x.dtype; });
  tensor.def_with_gil<PublishedTensor>("__repr__", "", [](const PublishedTensor& x) {
    return concat("PublishedTensor(shape=", x.shape, ", dtype=", x.dtype, ")");
  });

  using Self = PythonSubscriber;
  nb::class_<Self> type(module, "Subscriber", nb::is_weak_referenceable(),
                        docstring(R"(
Copies the weights of another job's `Publisher` into this job's tensors. The constructor waits
for the trainer, connects and plans, and writes nothing. A `with` block closes it.
ctx: The context of the engine.
ticket: The path of the Publisher's ticket, or its text.
targets: What this rank wants, in the forms that a `Transfer` takes. It may also be a
  function that gets `published` and returns them. That is called again whenever `published`
  changes.
strict: Whether a wanted element that the trainer lacks is an error.
timeout: How many seconds to wait for the trainer, and for each message of a pull. The
  default is the context's.
checksums: Whether to verify each pull.
ucx: Whether to use UCX between hosts if the trainer asks for it too. UCX authenticates
  nobody.
Aliases: It keeps the targets alive, and each pull writes them in place.
Communicates: All ranks of the context make it and pull together, and all get the same
  result or error.
PullError: No trainer answers within the timeout.
ValueError: The targets do not fit what is published.
>>> job, tail = sm.init(alone=True), np.zeros(2)
>>> with sm.Publisher(job, {'w': np.arange(4.0)}) as out:
...     missed = out.publish(version=7)
...     weights = sm.Subscriber(job, out.ticket, [sm.Block(tail, 'w', (4,), offset=(2,))])
...     print(weights.pull(), tail)
7 [2. 3.])")
                            .c_str());
  type.def(
      "__init__",
      [](Self* self, nb::handle context, nb::handle ticket, nb::handle targets, nb::handle strict,
         nb::handle timeout, nb::handle checksums, nb::handle ucx) {
        constexpr std::string_view kOp = "Subscriber";
        const auto read_options = [&] {
          return std::pair(ticket_from(kOp, ticket),
                           SubscriberOptions{convert<bool>(kOp, "strict", strict),
                                             convert<MaybeSeconds>(kOp, "timeout", timeout),
                                             convert<bool>(kOp, "checksums", checksums),
                                             convert<bool>(kOp, "ucx", ucx)});
        };
        OpScope::run(true, [&] {
          new (self) Self(convert<Context>(kOp, "ctx", context), targets, read_options);
          return nb::none();
        });
      },
      nb::sig("def __init__(self, ctx: Context, ticket: str | PathLike[str], targets: _Targets, *, "
              "strict: bool = True, timeout: _Duration | None = None, checksums: bool = False, "
              "ucx: bool = False) -> None"),
      "ctx"_a.none(), "ticket"_a.none(), "targets"_a.none(), nb::kw_only(),
      "strict"_a.none() = true, "timeout"_a.none() = nb::none(), "checksums"_a.none() = false,
      "ucx"_a.none() = false,
      "Waits for the trainer, connects and plans. The class describes the arguments.");

  const Scope own{type};
  own.def_with_gil<Self, nb::handle, nb::handle, nb::handle>(
      "pull(self, version: SupportsIndex | None=None, timeout: _Duration | None=None, "
      "targets: _Targets=None)",
      R"(
Brings the targets to the version that was published last. If they have it already, it copies
nothing. It connects again if the trainer has restarted.
version: The lowest version that will do. It waits until there is one.
timeout: The most seconds to wait, by default the Subscriber's.
targets: New targets, in place of the earlier ones.
Returns: The number of the version that the targets now hold on all ranks.
Aliases: It writes the targets in place, so call it while nothing reads them.
Communicates: All ranks of the engine call it. Each receives only the bytes that it keeps.
PullError: The trainer is gone or late. The error's `is_whole` says whether the targets can
  be used.
>>> job, received = sm.init(alone=True), np.zeros(3)
>>> out = sm.Publisher(job, {'w': np.ones(3)})
>>> weights = sm.Subscriber(job, out.ticket, {'w': received})
>>> missed = out.publish(version=7)
>>> weights.pull(), received
(7, array([1., 1., 1.]))
>>> out.close())",
      [](Self& self, nb::handle version, nb::handle timeout, nb::handle targets) {
        return self.pull(version, timeout, targets);
      });
  bind_subscriber_state(
      own, "version",
      "The version that the targets hold. It is None before the first pull, and while they are "
      "not whole.",
      &Subscriber::version);
  bind_subscriber_state(
      own, "is_whole",
      "Whether the targets hold one version. It is False after a pull that failed once it had "
      "begun to write.",
      &Subscriber::is_whole);
  bind_subscriber_state(own, "published",
                        "A dict with a `PublishedTensor` for each name that the trainer offers.",
                        &Subscriber::published);
  bind_subscriber_state(own, "unwritten",
                        "By name, how many target elements no pull writes, summed over all ranks.",
                        &Subscriber::unwritten);
  bind_subscriber_state(own, "unread",
                        "The sorted names of the published tensors that no rank wants.",
                        &Subscriber::unread);
  bind_subscriber_state(own, "bytes_received",
                        "The bytes that this rank receives in each pull that copies.",
                        &Subscriber::bytes_received);
  bind_subscriber_state(
      own, "socket_bytes",
      "The bytes that came over TCP in the last pull that copied. With deltas they are fewer "
      "than `bytes_received`.",
      &Subscriber::socket_bytes);
  bind_subscriber_state(own, "copies", "How many pulls have begun to write the targets.",
                        &Subscriber::copies);
  bind_closing<Self>(own, R"(
Disconnects, so that the trainer waits for this engine no more. A later `pull()` connects again.
>>> job, received = sm.init(alone=True), np.zeros(3)
>>> out = sm.Publisher(job, {'w': np.ones(3)})
>>> weights = sm.Subscriber(job, out.ticket, {'w': received})
>>> weights.close()
>>> missed = out.publish(version=7)
>>> weights.pull()
7
>>> out.close())");
}

}  // namespace

void bind_weight_sync(const Scopes& in) {
  nb::module_ module = in.module;
  bind_pull_error(module);
  bind_publisher(module);
  bind_subscriber(module);
}

}  // namespace stridemesh::python
