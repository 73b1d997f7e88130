#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <thread>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/dense/file_lock.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/claim.h>
#include <stridemesh/io/format/folder.h>

namespace stridemesh::detail {

namespace fs = std::filesystem;

namespace {

/// The domain of a claim that has no lock.
constexpr std::string_view kNoDomain = "0";

std::string lock_domain(const fs::path& folder) {
  std::string boot;
  struct stat status {};
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot) ||
      ::stat(folder.c_str(), &status) != 0) {
    return std::string(kNoDomain);
  }
  return std::to_string(std::hash<std::string>()(concat(boot, " ", status.st_dev)));
}

enum class Lock : std::uint8_t { taken, busy, unsupported };

Lock try_lock(const Descriptor& file, short type) {
  if (lock_bytes(file.get(), F_OFD_SETLK, type, 0, 0)) return Lock::taken;
  return errno == EAGAIN || errno == EACCES ? Lock::busy : Lock::unsupported;
}

fs::path folder_of(fs::path claim) { return claim.replace_extension(); }

/// In seconds. It is 0 for what is not there.
std::int64_t modified_at(const fs::path& path) {
  struct stat status {};
  return ::lstat(path.c_str(), &status) == 0 ? status.st_mtim.tv_sec : 0;
}

std::int64_t last_touched(const fs::path& claim) {
  std::int64_t latest = modified_at(claim);
  const fs::path folder = folder_of(claim);
  for (const std::string& name : names_in(folder)) {
    latest = std::max(latest, modified_at(folder / name));
  }
  return latest;
}

/// The claim stays until its folder has gone, so that a later sweep finishes the job.
void remove_claim(const fs::path& claim) {
  // The other ranks of a save that has failed may still be leaving their reports.
  constexpr int kMostTries = 100;
  for (int tries = 0; tries < kMostTries; ++tries) {
    std::error_code error;
    fs::remove_all(folder_of(claim), error);
    if (!error) ::unlink(claim.c_str());
    if (error != std::errc::directory_not_empty && error != std::errc::no_such_file_or_directory)
      return;
  }
}

}  // namespace

std::optional<Claim> Claim::try_make(std::string_view op, const fs::path& folder,
                                     std::string_view prefix, const fs::path& shown) {
  std::random_device random;
  for (std::string domain = lock_domain(folder);; domain = kNoDomain) {
    const fs::path path = folder / concat(prefix, domain, "-", random(), random(), ".lock");
    Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!file && (errno == ENOENT || errno == ESTALE)) return std::nullopt;
    if (!file) fail_system(op, shown, "create the file");
    Claim claim(path, std::move(file));
    const Lock lock = try_lock(claim.lock_, F_WRLCK);
    if (lock == Lock::unsupported && domain != kNoDomain) continue;
    // Until it was locked, a sweep could take the claim for abandoned.
    struct stat status {};
    if (lock == Lock::busy || ::lstat(path.c_str(), &status) != 0) return std::nullopt;
    claim.made_at_ = status.st_mtim.tv_sec;
    claim.user_ = status.st_uid;
    return claim;
  }
}

Claim::Claim(fs::path path, Descriptor lock) : path_(std::move(path)), lock_(std::move(lock)) {}

Claim::~Claim() {
  if (!lock_) return;
  lock_ = Descriptor();  // NFS would keep an open file, under another name.
  remove_claim(path_);
}

fs::path Claim::own_folder() const { return folder_of(path_); }

std::optional<fs::path> Claim::sweep(const fs::path& folder, std::string_view prefix,
                                     std::chrono::seconds patience) const {
  std::optional<fs::path> remaining;
  for (const std::string& name : names_in(folder)) {
    if (!name.starts_with(prefix) || !name.ends_with(".lock") || name == path_.filename()) continue;
    const std::string_view rest = std::string_view(name).substr(prefix.size());
    const std::string_view domain = rest.substr(0, rest.find('-'));
    if (domain.empty() || domain.find_first_not_of("0123456789") != std::string::npos) continue;

    const fs::path claim = folder / name;
    const Descriptor file(::open(claim.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    const Lock lock = file ? try_lock(file, F_RDLCK) : Lock::unsupported;
    const bool is_dead =
        lock == Lock::taken && domain != kNoDomain && domain == lock_domain(folder);
    if (is_dead || (lock != Lock::busy && made_at_ - last_touched(claim) > patience.count())) {
      remove_claim(claim);
    } else {
      remaining = claim;
    }
  }
  return remaining;
}

// Each save shows its claim first and then looks for others, so of two at least one sees the other
// and steps back. That needs no lock, and so holds between hosts that share none.
Claim take_turn(std::string_view op, const fs::path& folder) {
  using namespace std::chrono_literals;
  constexpr std::string_view kPrefix = ".stridemesh-turn-";
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  for (std::random_device random;; std::this_thread::sleep_for(1ms * (1 + random() % 50))) {
    std::optional<Claim> claim = Claim::try_make(op, folder, kPrefix, folder);
    if (!claim) {
      if (::access(folder.c_str(), F_OK) != 0) fail_system(op, folder, "open the folder");
      continue;
    }
    const std::optional<fs::path> other = claim->sweep(folder, kPrefix, 30s);
    if (!other) return std::move(*claim);
    if (std::chrono::steady_clock::now() > deadline) {
      fail_file(op, folder,
                concat("another save to it has not ended after a minute; it holds ",
                       printable(other->filename().native())));
    }
  }
}

}  // namespace stridemesh::detail
