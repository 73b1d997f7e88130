#pragma once

// Note [Claims]
//
// A claim is an empty file, `DOMAIN-TAG.lock`, that a save keeps locked while it works. It tells
// others whether what the save left, in the folder `DOMAIN-TAG`, is still in use.
//
// A free lock does not prove that the owner is dead: NFS with `nolock` and Lustre with `localflock`
// keep locks within a host. So DOMAIN names the mount, on one running kernel, on which the lock was
// taken. Within that domain a free lock is proof. From outside it, a claim also has to be old.

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include <stridemesh/io/format/file.h>

namespace stridemesh::detail {

class Claim {
 public:
  /// A new claim in `folder`, with a name that starts with `prefix`. Errors name `shown`. There is
  /// none if another save has removed it or `folder` meanwhile, so try again.
  static std::optional<Claim> try_make(std::string_view op, const std::filesystem::path& folder,
                                       std::string_view prefix, const std::filesystem::path& shown);
  Claim(Claim&&) = default;
  /// Removes the claim and its folder.
  ~Claim();

  /// A folder that the owner may create.
  std::filesystem::path own_folder() const;
  /// The user whom the file system takes the owner for.
  unsigned user() const { return user_; }

  /// Removes the abandoned claims in `folder` that start with `prefix`, with their folders. One
  /// from another domain must have been untouched for `patience`. Returns one that remains, if any.
  std::optional<std::filesystem::path> sweep(const std::filesystem::path& folder,
                                             std::string_view prefix,
                                             std::chrono::seconds patience) const;

 private:
  Claim(std::filesystem::path path, Descriptor lock);

  std::filesystem::path path_;
  Descriptor lock_;
  std::int64_t made_at_ = 0;  // By the file system's clock, which need not be this host's.
  unsigned user_ = 0;
};

/// Waits until no other save is changing the checkpoint in `folder`, and keeps the others out for
/// as long as the result lives.
Claim take_turn(std::string_view op, const std::filesystem::path& folder);

}  // namespace stridemesh::detail
