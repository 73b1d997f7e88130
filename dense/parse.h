#pragma once

/// @file
/// Values as people type them: in flags, in the environment and in Python's arguments. Case and the
/// space around a value never matter. docs/command.md lists the spellings.

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <stridemesh/dense/device.h>
#include <stridemesh/dense/dims.h>
#include <stridemesh/dense/dtype.h>

namespace stridemesh {

/// Where a text was typed, for the error that refuses it.
struct TextOrigin {
  /// The op, or the flag, that the error begins with.
  std::string_view op;
  std::string_view name = {};  ///< The parameter or the variable, unless `op` is the flag itself.
};

/// Reads "float32", "F32", "half" or "torch.float32". Throws TypeError for an unknown name, and for
/// one that NumPy and PyTorch read differently, such as "float".
DType parse_dtype(std::string_view text, const TextOrigin& origin);

/// Reads a shape, such as "8x8", "8,8" or "(8, 8)". An empty text has no dims. Sizes may be
/// negative, as in reshape(). Throws ValueError, as do the functions below.
Dims parse_dims(std::string_view text, const TextOrigin& origin = {"parse_dims"});

/// Reads "cpu", "cuda", "gpu" or "cuda:1". Without an index it is device 0.
Device parse_device(std::string_view text, const TextOrigin& origin = {"parse_device"});

/// Reads "30s", "500ms", "2min", "1h30m" or "0:10:00". A bare number counts seconds.
/// @code
/// assert(sm::parse_duration("1h30m").count() == 5400);
/// @endcode
std::chrono::duration<double> parse_duration(std::string_view text,
                                             const TextOrigin& origin = {"parse_duration"});

/// Reads "4096", "64M", "64MiB" or "1.5GB". Units such as M and MiB are powers of 1024, and those
/// such as MB are powers of 1000.
std::int64_t parse_bytes(std::string_view text, const TextOrigin& origin = {"parse_bytes"});

/// Reads "1", "on", "true" or "yes", and "0", "off", "false", "no" or an empty text.
bool parse_switch(std::string_view text, const TextOrigin& origin = {"parse_switch"});

namespace detail {

/// In lower case, and without the space around it.
std::string folded(std::string_view text);

/// Throws the ValueError of every parser. `kind` is such as "a duration".
[[noreturn]] void refuse_text(const TextOrigin& origin, std::string_view text,
                              std::string_view kind, std::string_view cause);

struct TypedDevice {
  DeviceType type;
  std::optional<int> index;
};

// For values that may also be something else. These give nothing where parse_*() would throw.
std::optional<TypedDevice> match_device(std::string_view text);
std::optional<bool> match_switch(std::string_view text);

/// The variable's value, or nothing if it is unset or blank.
std::optional<std::string_view> environment_text(const char* variable);
bool environment_switch(const char* variable, bool fallback = false);

}  // namespace detail
}  // namespace stridemesh
