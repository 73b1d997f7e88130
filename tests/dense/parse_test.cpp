// tests/python/test_spellings.py has the long lists. This is what only C++ reaches.

#include <gtest/gtest.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>

#include "support/refusals.h"

namespace stridemesh::test {
namespace {

TEST(Parse, GivesWhatOptionsTake) {
  EXPECT_EQ(parse_dims("(2, -1)"), (Dims{2, -1}));
  EXPECT_EQ(parse_device("CUDA:1"), Device::cuda(1));
  EXPECT_EQ(parse_device("gpu"), Device::cuda(0));
  EXPECT_EQ(parse_duration("1m 30s"), std::chrono::seconds(90));
  EXPECT_EQ(parse_bytes("1.1 kB"), 1100);
  EXPECT_TRUE(parse_switch("On\r\n"));
  EXPECT_FALSE(parse_switch(""));
}

TEST(Parse, ReadsTheNamesOfSafetensorsThatNumPyDoesNotReadOtherwise) {
  for (const detail::DTypeInfo& row : detail::kDTypeTable) {
    if (row.safetensors.empty()) continue;
    if (row.safetensors == "I8" || row.safetensors == "U8" || row.safetensors == "F4") {
      EXPECT_REFUSED(TypeError, "is ambiguous", parse_dtype(row.safetensors));
    } else {
      EXPECT_EQ(parse_dtype(row.safetensors), row.dtype);
    }
  }
}

TEST(Parse, NamesWhereABadTextWasTyped) {
  EXPECT_REFUSED(ValueError, "[parse_switch] cannot read '2' as a switch", parse_switch("2"));
  EXPECT_REFUSED(ValueError, "[train] cannot read limit='\\x1b' as a size",
                 parse_bytes("\x1b", {"train", "limit"}));
}

}  // namespace
}  // namespace stridemesh::test
