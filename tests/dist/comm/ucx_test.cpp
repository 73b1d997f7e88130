#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <latch>
#include <thread>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/transport/thread_communicator.h>
#include <stridemesh/dist/transport/ucx_communicator.h>
#include <stridemesh/dist/transport/ucx_worker.h>

#include "dist/comm/ucx_ranks.h"
#include "support/ranks.h"

namespace stridemesh::test {
namespace {

class Ucx : public ::testing::Test {
 protected:
  using Comm = std::unique_ptr<detail::Communicator>;
  using Buffer = std::vector<std::byte>;
  using Seconds = detail::Seconds;

  /// One size that UCX sends at once, and one for which it waits for the receive.
  static constexpr std::size_t kSmall = 8;
  static constexpr std::size_t kLarge = 16 << 20;

  void SetUp() override {
    if (!can_test_ucx()) GTEST_SKIP() << "it needs a build with UCX, and threads";
  }

  static auto start_send(const Comm& comm, int peer, const Buffer& bytes) {
    const std::array sends{detail::Send{peer, bytes.data(), bytes.size()}};
    return comm->start_exchange("probe", {}, sends, {});
  }

  static auto start_receive(const Comm& comm, int peer, Buffer& bytes) {
    const std::array receives{detail::Receive{peer, bytes.data(), bytes.size()}};
    return comm->start_exchange("probe", {}, {}, receives);
  }

  static auto fails_with(const std::string& text) {
    return ::testing::ThrowsMessage<CommError>(::testing::HasSubstr(text));
  }

  static detail::Note await_note(const Comm& comm) {
    for (int i = 0; i < 20000; ++i) {
      if (const std::optional<detail::Note> note = comm->take_note()) return *note;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return {-1, "none came"};
  }
};

TEST_F(Ucx, TakesThePlaceOfItsBootstrapAndLeavesSignalsAlone) {
  const auto handlers = [] {
    std::vector<void (*)(int)> all;
    for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGHUP, SIGALRM}) {
      struct sigaction action {};
      sigaction(signal, nullptr, &action);
      all.push_back(action.sa_handler);
    }
    return all;
  };
  const auto before = handlers();
  on_ucx_ranks(3, [](Comm& comm) {
    EXPECT_EQ(comm->name(), "threads");
    EXPECT_THAT(comm->hosts(), ::testing::ElementsAre(0, 1, 2));
    EXPECT_TRUE(comm->allows_background_thread());
  });
  EXPECT_EQ(handlers(), before);
  EXPECT_EQ(std::getenv("UCX_MEM_EVENTS"), nullptr);
}

TEST_F(Ucx, RefusesAMessageOfAnotherSize) {
  for (const auto& sizes :
       {std::pair(kSmall, kLarge), std::pair(kLarge, kSmall), std::pair(2 * kSmall, kSmall)}) {
    on_ucx_ranks(2, [&](Comm& comm) {
      Buffer bytes(comm->rank() == 0 ? sizes.first : sizes.second);
      if (comm->rank() == 1) {
        EXPECT_THAT([&] { start_receive(comm, 0, bytes)->wait(); },
                    fails_with(detail::concat("rank 0 sent ", sizes.first == kSmall ? "8" : "more",
                                              " bytes, but rank 1 expected ", sizes.second)));
        comm->post_note({0, "seen"});
        return;
      }
      const auto request = start_send(comm, 1, bytes);
      EXPECT_EQ(await_note(comm).text, "seen");
    });
  }
}

TEST_F(Ucx, DeliversWhatAFinishedRankSentAndThenNamesIt) {
  constexpr int kMessages = 4000;  // More than a socket holds.
  std::latch gone(1);
  on_ucx_ranks(2, [&](Comm& comm) {
    if (comm->rank() == 1) {
      for (int i = 0; i < kMessages; ++i) {
        start_send(comm, 0, Buffer(4000, static_cast<std::byte>(i)))->wait();
      }
      comm.reset();
      gone.count_down();
      return;
    }
    gone.wait();
    Buffer bytes(4000);
    for (int i = 0; i < kMessages; ++i) {
      start_receive(comm, 1, bytes)->wait();
      ASSERT_EQ(bytes.back(), static_cast<std::byte>(i));
    }
    const auto request = start_receive(comm, 1, bytes);
    EXPECT_FALSE(request->wait_for(Seconds(0)));
    EXPECT_THAT(request->missing(), ::testing::ElementsAre(1));
    EXPECT_THAT([&] { request->wait(); }, fails_with("[probe] rank 0 has lost rank 1"));
  });
}

TEST_F(Ucx, LeavesTheBufferOfADroppedRequestAloneAndStillCarriesNotes) {
  for (const int quitter : {0, 1}) {
    on_ucx_ranks(2, [&](Comm& comm) {
      const auto own = static_cast<std::byte>(comm->rank() + 1);
      Buffer bytes(4 * kLarge, own);
      auto request = comm->rank() == 0 ? start_send(comm, 1, bytes) : start_receive(comm, 0, bytes);
      if (comm->rank() != quitter) {
        try {
          request->wait();  // It may just make it.
        } catch (const CommError& error) {
          EXPECT_THAT(error.what(), ::testing::HasSubstr(detail::concat("lost rank ", quitter)));
        }
        EXPECT_EQ(await_note(comm).text, "why");
        EXPECT_NE(bytes.back(), std::byte{9});
        comm->post_note({quitter, "over"});
        return;
      }
      request.reset();
      std::memset(bytes.data(), 9, bytes.size());
      comm->post_note({1 - quitter, "why"});
      EXPECT_EQ(await_note(comm).text, "over");
      EXPECT_TRUE(bytes == Buffer(bytes.size(), std::byte{9}));
      EXPECT_THAT([&] { start_send(comm, 1 - quitter, bytes); }, fails_with("gave up probe"));
    });
  }
}

TEST_F(Ucx, TakesNotesAndAnAbortFromASecondThread) {
  std::latch over(2);
  on_ucx_ranks(2, [&](Comm& comm) {
    const int peer = 1 - comm->rank();
    Buffer bytes(kSmall);
    const auto request = start_receive(comm, peer, bytes);
    const std::jthread watchdog([&] {
      for (int i = 0; i < 20; ++i) {
        comm->post_note({peer, std::to_string(i)});
        const detail::Note note = await_note(comm);
        EXPECT_EQ(std::pair(note.peer, note.text), std::pair(peer, std::to_string(i)));
      }
      over.arrive_and_wait();
      comm->abort("the watchdog barked");
    });
    EXPECT_THAT([&] { request->wait(); }, fails_with("the watchdog barked"));
  });
}

TEST_F(Ucx, OutlivesAForkedChildThatDropsIt) {
  on_ucx_ranks(2, [](Comm& comm) {
    Buffer bytes(kLarge, static_cast<std::byte>(comm->rank()));
    auto request = comm->rank() == 0 ? start_receive(comm, 1, bytes) : nullptr;
    if (comm->rank() == 0) {
      const pid_t child = fork();
      if (child == 0) {
        alarm(20);
        request.reset();
        comm.reset();
        _exit(0);
      }
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
      comm->post_note({1, "go"});
    } else {
      EXPECT_EQ(await_note(comm).text, "go");
      request = start_send(comm, 0, bytes);
    }
    request->wait();
    EXPECT_EQ(bytes.back(), std::byte{1});
  });
}

TEST_F(Ucx, CarriesMoreThanTwoGibibytes) {
  if (!detail::environment_switch("STRIDEMESH_SLOW_TESTS")) GTEST_SKIP() << "it needs 5 GiB";
  on_ucx_ranks(2, [](Comm& comm) {
    Buffer bytes((std::size_t{1} << 31) + 5);
    const std::array places{std::size_t{0}, bytes.size() / 2, bytes.size() - 1};
    if (comm->rank() == 0) {
      for (const std::size_t place : places) bytes[place] = std::byte{7};
    }
    (comm->rank() == 0 ? start_send(comm, 1, bytes) : start_receive(comm, 0, bytes))->wait();
    for (const std::size_t place : places) EXPECT_EQ(bytes[place], std::byte{7});
  });
}

TEST_F(Ucx, AWorkerCancelsAReceiveAndProbesForItsMessage) {
  const auto from = detail::make_ucx_worker("lo");
  const auto to = detail::make_ucx_worker("lo");
  Buffer bytes(kSmall);
  detail::UcxOperation receive = to->receive(0x10, 0xf0, bytes);
  to->cancel(receive);
  ASSERT_TRUE(to->test(receive));
  EXPECT_EQ(receive.state, detail::UcxOperation::State::failed);

  const Buffer sent(3, std::byte{5});
  from->send(from->connect(to->address()), 0x12, sent);
  const auto deadline = detail::deadline_after(Seconds(20));
  while (!to->probe(0x10, 0xf0)) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline);
    from->progress();
    to->progress();
  }
  EXPECT_EQ(to->probe(0x10, 0xf0)->tag, 0x12U);
  EXPECT_FALSE(to->probe(0x20, 0xf0));
  receive = to->receive(0x10, 0xf0, bytes);
  ASSERT_TRUE(to->test(receive));
  EXPECT_EQ(receive.received, sent.size());
  EXPECT_EQ(bytes[2], std::byte{5});
}

TEST(WithoutUcx, AllRanksKeepTheirBootstrap) {
  if (under_mpirun()) GTEST_SKIP() << "it needs threads";
  const detail::Seconds timeout(30);
  const detail::ThreadGroup group({"a", "b", "c"}, timeout);
  std::array<std::jthread, 3> threads;
  for (int rank = 0; rank < 3; ++rank) {
    threads.at(rank) = std::jthread([&, rank] {
      auto bootstrap = group.communicator(rank);
      const detail::Communicator* const before = bootstrap.get();
      const auto comm = detail::over_ucx(std::move(bootstrap), timeout, rank == 1 ? "none" : "lo");
      EXPECT_EQ(comm.get(), before);
      EXPECT_THAT(detail::all_gather_bytes(*comm, "probe", std::to_string(rank)),
                  ::testing::ElementsAre("0", "1", "2"));
    });
  }
}

}  // namespace
}  // namespace stridemesh::test
