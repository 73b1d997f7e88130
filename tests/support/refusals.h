#pragma once

#include <functional>
#include <string_view>

#include <gtest/gtest.h>

/// Expects that the expression throws an `Exception` whose message contains `text`.
#define EXPECT_REFUSED(Exception, text, ...) \
  EXPECT_TRUE(::stridemesh::test::refuses<Exception>([&] { (void)(__VA_ARGS__); }, text))

namespace stridemesh::test {

template <class Exception>
testing::AssertionResult refuses(const std::function<void()>& call, std::string_view text) {
  try {
    call();
  } catch (const Exception& error) {
    const bool found = std::string_view(error.what()).find(text) != std::string_view::npos;
    return testing::AssertionResult(found) << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace stridemesh::test
