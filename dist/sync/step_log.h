#pragma once

// What a rank remembers of its ops. See Note [Histories] in dist/tensor/history.h.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include <stridemesh/dense/fork.h>

namespace stridemesh::detail {

/// One op in a history. It is plain data, which travels after a mismatch.
struct Step {
  std::uint64_t hash = 0;  ///< Of the result.
  std::array<std::uint64_t, 3> operands{};
  std::array<double, 2> numbers{};
  std::uint64_t turn = 0;  ///< The op's number, if it communicated.
  std::uint8_t operand_count = 0;
  std::uint8_t number_count = 0;
  std::array<char, 54> op{};  ///< Ends in 0.
};

/// Such as "mul with 2".
std::string to_string(const Step& step);

/// The latest steps of one rank, through which an error traces a mismatch to its start.
class StepLog {
 public:
  void add(const Step& step);
  std::vector<Step> steps() const;

 private:
  static constexpr std::size_t kCapacity = 512;

  mutable ForkSafe<> mutex_;
  std::vector<Step> steps_;
  std::size_t count_ = 0;
};

}  // namespace stridemesh::detail
