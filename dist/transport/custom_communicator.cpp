#include <array>
#include <utility>

#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transport/custom_communicator.h>
#include <stridemesh/dist/transport/host_collectives.h>

namespace stridemesh {

std::string Transport::host() const {
  std::array<char, 256> text{};
  gethostname(text.data(), text.size() - 1);
  return text.data();
}

namespace detail {
namespace {

class CustomRequest final : public Request {
 public:
  CustomRequest(Transport& transport, Seconds timeout, std::string_view op,
                std::span<const Send> sends, std::span<const Receive> receives)
      : transport_(transport), timeout_(timeout), op_(op) {
    peers_.reserve(sends.size() + receives.size());
    for (const Send& send : sends) peers_.push_back(send.peer);
    for (const Receive& receive : receives) peers_.push_back(receive.peer);
    try {
      exchange_ = transport.start(sends, receives);
    } catch (const std::exception& error) {
      refuse(error.what());
    }
    if (!exchange_) refuse("start() returned null");
  }

  void wait() override {
    if (wait_in_slices(*this, timeout_)) return;
    fail<CommError>(op_, timeout_cause(transport_.rank(), timeout_, peers_));
  }

  bool wait_for(Seconds limit) override {
    try {
      if (exchange_ && exchange_->wait_for(limit)) exchange_.reset();
    } catch (const std::exception& error) {
      refuse(error.what());
    }
    return !exchange_;
  }

  std::vector<int> missing() const override { return exchange_ ? peers_ : std::vector<int>(); }

 private:
  [[noreturn]] void refuse(std::string_view cause) const {
    fail<CommError>(op_, "the transport '", transport_.name(), "' failed on rank ",
                    transport_.rank(), ": ", cause);
  }

  Transport& transport_;
  Seconds timeout_;
  std::string op_;
  std::vector<int> peers_;
  std::unique_ptr<Transport::Exchange> exchange_;  // Null once it is over.
};

class CustomCommunicator final : public Communicator {
 public:
  CustomCommunicator(std::unique_ptr<Transport> transport, Seconds timeout)
      : Communicator(
            {transport->name(), transport->rank(), {}, transport->allows_background_thread()}),
        transport_(std::move(transport)),
        timeout_(timeout) {
    const int ranks = transport_->size();
    if (rank() < 0 || rank() >= ranks) {
      fail<ValueError>("init", "the transport '", name(), "' says that it is rank ", rank(), " of ",
                       ranks);
    }
    endpoint_.hosts.resize(ranks);  // find_hosts() needs size().
    endpoint_.hosts = find_hosts(*this, transport_->host());
  }

  void abort(const std::string& cause) override { transport_->abort(cause); }

  std::unique_ptr<Request> start_exchange(std::string_view op, Device /*device*/,
                                          std::span<const Send> sends,
                                          std::span<const Receive> receives) override {
    return std::make_unique<CustomRequest>(*transport_, timeout_, op, sends, receives);
  }

 private:
  std::unique_ptr<Transport> transport_;
  Seconds timeout_;
};

}  // namespace

std::unique_ptr<Communicator> make_custom_communicator(std::unique_ptr<Transport> transport,
                                                       Seconds timeout) {
  if (!transport) fail<ValueError>("init", "the transport is null");
  return std::make_unique<CustomCommunicator>(std::move(transport), timeout);
}

}  // namespace detail
}  // namespace stridemesh
