// Runs as root in the virtual machine of nfs.sh, which serves /export over NFS on its loopback.
// Two mounts that share no cache stand for two hosts: a thread sees one of them as /shared. What
// was saved is judged by the server's own files. Each argument is a set of mount options to try.

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <future>
#include <numeric>
#include <sstream>
#include <thread>

#include <sched.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/io/safetensors.h>
#include <stridemesh/launch/run_threads.h>
#include <stridemesh/transform/creation.h>

namespace stridemesh::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using detail::concat;

void require(bool holds, const std::string& complaint) {
  if (!holds) throw std::runtime_error(complaint);
}

void require_success(int status, std::string_view call) {
  require(status == 0, concat(call, ": ", std::strerror(errno)));
}

std::string mount_of(int host) { return concat("/host", host); }

void move_to_host(int host) {
  require_success(unshare(CLONE_NEWNS), "unshare");
  require_success(mount(mount_of(host).c_str(), "/shared", nullptr, MS_BIND, nullptr), "bind");
}

std::future<void> on_host(int host, std::function<void()> work) {
  return std::async(std::launch::async, [host, work = std::move(work)] {
    move_to_host(host);
    work();
  });
}

std::string contents(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// A folder of its own for each check.
struct Place {
  fs::path shared;
  fs::path server;
};

DenseTensorMap model(int value) {
  const DenseTensor x = full({4}, value, DType::int32);
  return {{"a", x}, {"b", x}, {"c", x}};
}

/// The one value in all of a model.
int value_in(const fs::path& path) {
  const DenseTensorMap tensors = load(path);
  const int value = to_vector<int>(tensors.at("a")).front();
  for (const auto& [name, x] : tensors) {
    require(to_vector<int>(x) == std::vector<int>(4, value), "two checkpoints are mixed");
  }
  return value;
}

void require_no_leftovers(const Place& place) {
  for (const auto& entry : fs::recursive_directory_iterator(place.server)) {
    require(!entry.path().filename().native().starts_with('.'), entry.path().native() + " is left");
  }
}

/// With `is_read`, a program on host 0 reads the drafts, as a backup does, which fills its cache.
void save_shared_pages(const Place& place, bool is_read) {
  constexpr int kFiles = 10;
  constexpr int kTensors = 4;
  const auto values_of = [](int file, int tensor) {
    std::vector<int> values(2 + 300 * file);
    std::iota(values.begin(), values.end(), 1 + 10'000 * tensor);
    return values;
  };
  run_threads(2, [&](const Context& ctx) {
    move_to_host(ctx.rank());
    const ProcessMesh mesh(ctx, {2});
    for (int file = 0; file < kFiles; ++file) {
      DistTensorMap tensors;
      for (int k = 0; k < kTensors; ++k) {
        tensors.emplace(concat(k), distribute(from_vector(values_of(file, k)), mesh, {Shard(0)}));
      }
      // Host 1 starts late and ends early, so that what host 0 has cached is stale when it writes.
      int step = 0;
      const Progress pause = [&](std::int64_t, std::int64_t) {
        if (step++ > 0) return;
        if (is_read && ctx.rank() == 0) {
          for (const auto& entry : fs::recursive_directory_iterator(place.shared)) {
            if (entry.is_regular_file()) contents(entry.path());
          }
        }
        std::this_thread::sleep_for(ctx.rank() == 0 ? 200ms : 50ms);
      };
      save(place.shared / concat(file), tensors, {.progress = pause});
    }
  });
  int corrupt = 0;
  for (int file = 0; file < kFiles; ++file) {
    std::string data;
    for (int k = 0; k < kTensors; ++k) {
      const std::vector<int> values = values_of(file, k);
      data.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int));
    }
    if (!contents(place.server / concat(file)).ends_with(data)) ++corrupt;
  }
  require(corrupt == 0, concat(corrupt, " of ", kFiles, " files are corrupt"));
  require_no_leftovers(place);
}

/// Unlocking flushes the bytes, and must not swallow the server's refusal of them.
void fill_the_disk(const Place& place) {
  on_host(0, [&] { save(place.shared / "x", model(1)); }).get();
  const std::vector<int> errors = run_threads(2, [&](const Context& ctx) {
    move_to_host(ctx.rank());
    const DenseTensor too_large = ones({5 << 20}, DType::uint8);
    try {
      save(place.shared / "x", {{"a", distribute(too_large, ProcessMesh(ctx, {2}), {Shard(0)})}});
    } catch (const IoError& error) {
      return std::strstr(error.what(), "No space left") == nullptr ? 0 : 1;
    }
    return 0;
  });
  require(errors == std::vector{1, 1}, "a rank has not heard that the disk is full");
  require(value_in(place.server / "x") == 1, "the previous checkpoint is lost");
}

void overtake_a_save(const Place& place) {
  const fs::path path = place.shared / "x";
  const Progress overtake = [&](std::int64_t, std::int64_t) {
    on_host(1, [&] { save(path, model(1)); }).get();
  };
  on_host(0, [&] { save(path, model(2), {.progress = overtake}); }).get();
  require(value_in(place.server / "x") == 2, "the last save is lost");
  require_no_leftovers(place);
}

void race_for_a_folder(const Place& place) {
  for (int round = 0; round < 10; ++round) {
    const auto job = [&](int host) {
      return on_host(host, [&, host] {
        save(place.shared / "x", model(2 * round + host), {.max_file_bytes = 1});
      });
    };
    std::array jobs{job(0), job(1)};
    for (std::future<void>& each : jobs) each.get();
    require(value_in(place.server / "x") / 2 == round, "both saves are lost");
  }
  require_no_leftovers(place);
}

void load_what_another_host_saved(const Place& place) {
  for (const char* name : {"file", "folder/"}) {
    const fs::path path = place.shared / name;
    on_host(1, [&] { require(!fs::exists(path), "it is there already"); }).get();
    for (int value = 0; value < 3; ++value) {
      on_host(0, [&] { save(path, model(value)); }).get();
      on_host(1, [&] { require(value_in(path) == value, "an old checkpoint was loaded"); }).get();
      // Kept under another name, the old file does not go stale.
      const fs::path file = fs::is_directory(place.server / name)
                                ? place.server / name / "model.safetensors"
                                : place.server / name;
      fs::create_hard_link(file, place.server / concat("kept-", name[1], value));
    }
  }
}

void tidy_after_a_killed_save(const Place& place) {
  for (const int next_host : {0, 1}) {
    const pid_t child = fork();
    if (child == 0) {
      move_to_host(0);
      save(place.shared / "step-1/", model(1), {.progress = [](auto...) { std::raise(SIGKILL); }});
      _exit(1);
    }
    waitpid(child, nullptr, 0);
    require(!fs::exists(place.server / "step-1"), "a killed save looks like a checkpoint");
    if (next_host == 1) {
      for (const auto& entry : fs::recursive_directory_iterator(place.server)) {
        fs::last_write_time(entry.path(), entry.last_write_time() - 2h);
      }
    }
    on_host(next_host, [&] { save(place.shared / "step-2/", model(2)); }).get();
    // The client removes a file that was open a moment after it is closed.
    std::this_thread::sleep_for(200ms);
    on_host(next_host, [&] { save(place.shared / "step-2/", model(3)); }).get();
    require_no_leftovers(place);
  }
}

/// Returns the number of checks that failed.
int check_with(const std::string& options) {
  const std::string all = options + ",addr=127.0.0.1,nosharecache";
  for (const int host : {0, 1}) {
    fs::create_directory(mount_of(host));
    const char* const source = options.starts_with("vers=4") ? "127.0.0.1:/" : "127.0.0.1:/export";
    require_success(mount(source, mount_of(host).c_str(), "nfs", 0, all.c_str()), "mount " + all);
  }
  const std::vector<std::pair<const char*, std::function<void(const Place&)>>> checks{
      {"two hosts write one page", [](const Place& place) { save_shared_pages(place, false); }},
      {"the same, while it is read", [](const Place& place) { save_shared_pages(place, true); }},
      {"the disk fills", fill_the_disk},
      {"one job overtakes another", overtake_a_save},
      {"two jobs replace one folder", race_for_a_folder},
      {"a load follows another host's save", load_what_another_host_saved},
      {"a killed save's drafts go", tidy_after_a_killed_save},
  };
  int failures = 0;
  for (const auto& [title, check] : checks) {
    const std::string name = concat(options, " ", title);
    try {
      fs::create_directory("/export/" + name);
      check({"/shared/" + name, "/export/" + name});
      std::printf("ok      %s: %s\n", options.c_str(), title);
    } catch (const std::exception& error) {
      std::printf("FAILED  %s: %s: %s\n", options.c_str(), title, error.what());
      ++failures;
    }
    std::fflush(stdout);
    std::error_code ignored;
    fs::remove_all("/export/" + name, ignored);
  }
  for (const int host : {0, 1}) umount2(mount_of(host).c_str(), MNT_DETACH);
  return failures;
}

}  // namespace
}  // namespace stridemesh::test

int main(int argc, char** argv) try {
  std::filesystem::create_directory("/shared");
  int failures = 0;
  for (int k = 1; k < argc; ++k) failures += stridemesh::test::check_with(argv[k]);
  return failures == 0 && argc > 1 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
