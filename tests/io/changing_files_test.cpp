// Files that are replaced, rewritten or cut short while they are being loaded.

#include <csignal>
#include <fstream>
#include <future>

#include <fcntl.h>
#include <sys/resource.h>

#include <stridemesh/io/dense/file_window.h>
#include <stridemesh/io/dense/npy.h>
#include <stridemesh/io/dense/safetensors.h>
#include <stridemesh/transform/creation.h>

#include "io/raw_files.h"

namespace stridemesh::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

class ChangingFiles : public ::testing::Test {
 protected:
  static DenseTensorMap filled(int count, int value) {
    DenseTensorMap tensors;
    for (int k = 0; k < count; ++k) tensors[std::to_string(k)] = full({1}, value, DType::int32);
    return tensors;
  }

  TempFolder folder;
};

TEST_F(ChangingFiles, ASaveDuringALoadLeavesItTheOldValues) {
  for (const SaveOptions& options : {SaveOptions{}, SaveOptions{.max_file_bytes = 1}}) {
    const fs::path path = folder / (options.max_file_bytes ? "folder" : "file");
    save(path, filled(3, 1), options);
    const DenseTensorMap targets = filled(3, 0);
    load_into(path, targets, [&](auto...) { save(path, filled(3, 2), options); });
    for (const auto& [name, x] : targets) EXPECT_THAT(to_vector<int>(x), ElementsAre(1));
  }
}

TEST_F(ChangingFiles, AWriteInPlaceIsNoticedEvenInTheLastTensor) {
  const fs::path path = folder / "x.npy";
  save_npy(path, zeros({9 << 20}, DType::uint8));
  fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(1));
  const Progress overwrite = [&](auto...) {
    std::fstream(path, std::ios::in | std::ios::out).seekp(-1, std::ios::end) << 'x';
  };
  EXPECT_THAT([&] { load_npy(path, {}, overwrite); },
              fails_with<IoError>("changed while it was being loaded"));
}

TEST_F(ChangingFiles, ALoadWaitsForAFileServersLease) {
  const fs::path path = folder / "x";
  save(path, filled(1, 1));
  const detail::Descriptor server(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (fcntl(server.get(), F_SETLEASE, F_WRLCK) != 0) GTEST_SKIP() << "no leases";
  fcntl(server.get(), F_SETOWN, 0);  // No signal when the lease is to be given up.
  auto loaded = std::async(std::launch::async, [&] { return load(path); });
  while (fcntl(server.get(), F_GETLEASE) == F_WRLCK) std::this_thread::yield();
  fcntl(server.get(), F_SETLEASE, F_UNLCK);
  EXPECT_THAT(to_vector<int>(loaded.get().at("0")), ElementsAre(1));
}

TEST_F(ChangingFiles, MoreFilesThanDescriptorsLoad) {
  save(folder.path(), filled(50, 1), {.max_file_bytes = 1});
  struct rlimit before {};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const struct rlimit few { names_in("/proc/self/fd").size() + 30, before.rlim_max };
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
  EXPECT_NO_THROW(EXPECT_THAT(to_vector<int>(load(folder.path()).at("9")), ElementsAre(1)));
  const Progress replace_last = [&](auto...) {
    save(folder / "model-00050-of-00050.safetensors", filled(1, 2));
  };
  EXPECT_THAT([&] { load(folder.path(), {}, {.progress = replace_last}); },
              fails_with<IoError>("changed while it was being loaded"));
  setrlimit(RLIMIT_NOFILE, &before);
}

TEST_F(ChangingFiles, AFileCutShortUnderItsMappingIsAnErrorAndNoSignal) {
  constexpr std::int64_t kBytes = 1 << 20;
  static volatile std::sig_atomic_t heard = 0;
  heard = 0;
  const auto own_handler = +[](int) { heard = heard + 1; };
  const auto before = std::signal(SIGBUS, own_handler);
  {
    const fs::path path = folder.put("x", std::string(kBytes, 'x'));
    const detail::File file("load", path);
    detail::FileWindow window(file, kBytes, false);
    std::byte byte{};
    window.copy(window.show({0, 1}, kBytes), &byte, false);
    EXPECT_EQ(byte, std::byte{'x'});
    window.check();
    fs::resize_file(path, 0);
    window.copy(window.show({kBytes / 2, 1}, kBytes), &byte, false);
    EXPECT_THAT([&] { window.check(); }, fails_with<IoError>("changed while it was being loaded"));
    EXPECT_EQ(+heard, 0);
    std::raise(SIGBUS);
    EXPECT_EQ(+heard, 1) << "the program's own handler still gets the others";
  }
  EXPECT_EQ(std::signal(SIGBUS, before), own_handler);
}

}  // namespace
}  // namespace stridemesh::test
