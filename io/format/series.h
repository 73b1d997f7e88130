#pragma once

// The numbered checkpoints of one run, such as step-100 and step-200.

#include <filesystem>
#include <string>
#include <string_view>

namespace stridemesh::detail {

/// The name with a NUL for each number in it.
std::string without_numbers(std::string_view name);

/// Refuses a count that is not positive, and a path whose name has no number.
void check_keep_last(std::string_view op, const std::filesystem::path& path, int count);

/// See SaveOptions::keep_last. Each checkpoint leaves in one step, so none is ever half there.
void remove_older(std::string_view op, const std::filesystem::path& newest, int keep_last);

}  // namespace stridemesh::detail
