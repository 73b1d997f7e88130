// What a save does to the files that were there, and to those of other saves.

#include <csignal>
#include <thread>

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <stridemesh/dense/file_lock.h>
#include <stridemesh/io/dense/npy.h>
#include <stridemesh/io/dense/safetensors.h>
#include <stridemesh/io/format/file.h>
#include <stridemesh/transform/creation.h>

#include "io/raw_files.h"

namespace stridemesh::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::StartsWith;

class Replacing : public ::testing::Test {
 protected:
  static SaveOptions file_per_tensor() { return {.max_file_bytes = 1}; }

  /// One tensor of one element for each letter of `names`.
  static DenseTensorMap model(std::string_view names, int value) {
    DenseTensorMap tensors;
    for (const char name : names) tensors[{name}] = full({1}, value, DType::int32);
    return tensors;
  }

  static std::vector<int> values_in(const fs::path& path) {
    std::vector<int> values;
    for (const auto& [name, x] : load(path)) values.push_back(to_vector<int>(x).at(0));
    return values;
  }

  static void kill_a_save_to(const fs::path& path) {
    const pid_t child = fork();
    if (child == 0) {
      try {
        save(path, model("a", 1), {.progress = [](auto...) { std::raise(SIGKILL); }});
      } catch (const Error&) {
      }
      _exit(1);
    }
    int status = 0;
    waitpid(child, &status, 0);
    ASSERT_TRUE(WIFSIGNALED(status));
  }

  std::set<std::string> all_names() const {
    std::set<std::string> names;
    for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
      names.insert(entry.path().lexically_relative(folder.path()));
    }
    return names;
  }

  void put_index(const std::string& weight_map) const {
    folder.put("model.safetensors.index.json", R"({"weight_map":{)" + weight_map + "}}");
  }

  TempFolder folder;
};

TEST_F(Replacing, ALinkIntoACacheLeavesTheBlobAlone) {
  fs::create_directories(folder / "blobs");
  fs::create_directories(folder / "snapshot");
  for (const std::string& hash : {std::string(64, '7'), "sha256-" + std::string(40, 'c')}) {
    const fs::path blob = folder.put("blobs/" + hash, "blob");
    const fs::path link = folder / "snapshot" / hash.substr(0, 3);
    const fs::path shortcut = folder / hash.substr(0, 3);
    fs::create_symlink("../blobs/" + hash, link);
    fs::create_symlink(link, shortcut);

    save(shortcut, model("a", 1));
    EXPECT_EQ(read_file(link), "blob");
    save_npy(link, full({1}, 2, DType::int32));
    EXPECT_EQ(read_file(blob), "blob");
    EXPECT_THAT(values_in(shortcut), ElementsAre(1));
    EXPECT_THAT(to_vector<int>(load_npy(link)), ElementsAre(2));
  }
}

TEST_F(Replacing, RemovesTheShardsThatTheOldIndexListed) {
  const TempFolder outside;
  fs::create_directory(folder / "part");
  fs::create_directory_symlink(outside.path(), folder / "link");
  for (const char* name : {"odd.safetensors", "part/b.safetensors", "link/c.safetensors",
                           "config.json", "unlisted.safetensors"}) {
    folder.put(name, "old");
  }
  put_index(R"("a":"odd.safetensors","b":"part/b.safetensors","c":"link/c.safetensors",)"
            R"("d":"config.json","e":"./model-00001-of-00002.safetensors")");
  save(folder.path(), model("ab", 1), file_per_tensor());
  EXPECT_THAT(all_names(),
              ElementsAre("config.json", "link", "model-00001-of-00002.safetensors",
                          "model-00002-of-00002.safetensors", "model.safetensors.index.json",
                          "part", "unlisted.safetensors"));
  EXPECT_THAT(names_in(outside.path()), ElementsAre("c.safetensors"));
  EXPECT_THAT(values_in(folder.path()), ElementsAre(1, 1));
}

TEST_F(Replacing, AnIndexThatListsTheOnlyFileCounts) {
  save(folder / "model.safetensors", model("a", 1));
  save(folder / "mtp.safetensors", model("b", 2));
  put_index(R"("a":"gone.safetensors")");
  EXPECT_THAT(values_in(folder.path()), ElementsAre(1)) << "as Hugging Face's loaders have it";
  put_index(R"("a":"./model.safetensors","b":"mtp.safetensors")");
  EXPECT_THAT(values_in(folder.path()), ElementsAre(1, 2));

  save(folder.path(), model("ab", 3), file_per_tensor());
  EXPECT_THAT(values_in(folder.path()), ElementsAre(3, 3));
  EXPECT_THAT(all_names(), ElementsAre(StartsWith("model-"), StartsWith("model-"),
                                       "model.safetensors.index.json"));
  save(folder / "model.safetensors", model("a", 4));
  EXPECT_THAT(values_in(folder.path()), ElementsAre(4));
}

TEST_F(Replacing, APrivateFolderStaysPrivateInAnyNumberOfFiles) {
  const gid_t group = geteuid() == 0 ? 4321 : getegid();
  save(folder.path(), model("a", 1));
  ASSERT_EQ(chown((folder / "model.safetensors").c_str(), -1, group), 0);
  fs::permissions(folder / "model.safetensors", fs::perms{0640});
  for (const char* names : {"ab", "abc", "abc", "a"}) {
    save(folder.path(), model(names, 2), file_per_tensor());
    for (const std::string& name : all_names()) {
      struct stat status {};
      ASSERT_EQ(stat((folder / name).c_str(), &status), 0);
      EXPECT_EQ(status.st_mode & 0777, 0640) << name;
      EXPECT_EQ(status.st_gid, group) << name;
    }
  }
}

TEST_F(Replacing, KeepsTheAcl) {
  // The owner and user 4321 may read. The mode shows the mask in the place of the group.
  constexpr std::array<std::uint32_t, 11> kAcl{2,   0x60001, ~0U, 0x40002, 4321, 0x4,
                                               ~0U, 0x40010, ~0U, 0x20,    ~0U};
  constexpr const char* kName = "system.posix_acl_access";
  const fs::path path = folder.put("x", "old");
  if (setxattr(path.c_str(), kName, kAcl.data(), sizeof kAcl, 0) != 0) GTEST_SKIP() << "no ACLs";
  save(path, model("a", 1));
  std::array<std::uint32_t, 11> found{};
  EXPECT_EQ(getxattr(path.c_str(), kName, found.data(), sizeof found), sizeof found);
  EXPECT_EQ(found, kAcl);
}

TEST_F(Replacing, AKilledSaveShowsNothingAndGoesWithTheNextStep) {
  kill_a_save_to(folder / "step-100.safetensors");
  kill_a_save_to(folder / "step-100/");
  EXPECT_THAT(names_in(folder.path()), ElementsAre(StartsWith(".")));
  fs::create_directory(folder / "step-90");
  kill_a_save_to(folder / "step-90/model.safetensors");

  save(folder / "step-110/", model("a", 2));
  EXPECT_THAT(all_names(), ElementsAre("step-110", "step-110/model.safetensors", "step-90"));
  kill_a_save_to(folder / "step-90");
  save(folder / "step-110/model.safetensors", model("a", 3));
  EXPECT_THAT(names_in(folder / "step-90"), IsEmpty());
}

TEST_F(Replacing, AnotherHostsDraftsGoOnlyWhenUnlockedAndOld) {
  const fs::path area = folder / detail::concat(".stridemesh-drafts-", geteuid());
  const fs::path claim = area / "1-2.lock";
  const fs::path draft = area / "1-2/0";
  fs::create_directories(draft.parent_path());
  write_file(claim, "");
  write_file(draft, "");
  const auto survives_a_save = [&] {
    save(folder / "x", model("a", 1));
    return fs::exists(draft);
  };
  const auto long_ago = fs::file_time_type::clock::now() - 2h;
  fs::last_write_time(claim, long_ago);
  EXPECT_TRUE(survives_a_save()) << "it is being written, and its host may keep locks to itself";
  fs::last_write_time(draft, long_ago);
  {
    const detail::Descriptor owner(open(claim.c_str(), O_RDWR | O_CLOEXEC));
    ASSERT_TRUE(detail::lock_bytes(owner.get(), F_OFD_SETLK, F_WRLCK, 0, 0));
    EXPECT_TRUE(survives_a_save());
  }
  EXPECT_FALSE(survives_a_save());
  EXPECT_THAT(all_names(), ElementsAre("x"));
}

TEST_F(Replacing, ASaveInsideAnotherLeavesItsDraftsAlone) {
  for (const char* name : {"file", "folder/"}) {
    const Progress overtake = [&](auto...) { save(folder / name, model("a", 1)); };
    save(folder / name, model("a", 2), {.progress = overtake});
    EXPECT_THAT(values_in(folder / name), ElementsAre(2));
  }
  EXPECT_THAT(all_names(), ElementsAre("file", "folder", "folder/model.safetensors"));
}

TEST_F(Replacing, SavesToOneFolderTakeTurns) {
  std::vector<std::jthread> savers;
  savers.reserve(4);
  for (int i = 0; i < 4; ++i) {
    savers.emplace_back([&, i] {
      EXPECT_NO_THROW(for (int k = 0; k < 3; ++k)
                          save(folder / "m", model("abc", i), file_per_tensor()));
    });
  }
  savers.clear();
  const std::vector<int> values = values_in(folder / "m");
  EXPECT_THAT(values, Each(values.at(2)));
  EXPECT_EQ(all_names().size(), 5);
}

}  // namespace
}  // namespace stridemesh::test
