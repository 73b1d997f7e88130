#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <vector>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/scanner.h>
#include <stridemesh/dense/text.h>

namespace stridemesh {
namespace {

using detail::concat;
using detail::folded;
using detail::in_quotes;
using detail::refuse_text;

template <class Value>
struct Spelling {
  std::string_view words;  ///< With a space between them.
  Value value;
};

bool is_among(std::string_view word, std::string_view words) {
  return word.find(' ') == std::string_view::npos &&
         concat(" ", words, " ").find(concat(" ", word, " ")) != std::string::npos;
}

template <class Value, std::size_t Count>
std::optional<Value> look_up(const std::array<Spelling<Value>, Count>& table,
                             std::string_view word) {
  for (const Spelling<Value>& row : table) {
    if (is_among(word, row.words)) return row.value;
  }
  return std::nullopt;
}

/// Beside each dtype's own name.
constexpr auto kDTypeSpellings = std::to_array<Spelling<DType>>({
    {"bool_ boolean", DType::bool_},
    {"u16", DType::uint16},
    {"u32", DType::uint32},
    {"u64", DType::uint64},
    {"i16 short", DType::int16},
    {"i32", DType::int32},
    {"i64 long", DType::int64},
    {"e4m3 e4m3fn f8_e4m3 f8_e4m3fn fp8_e4m3 fp8_e4m3fn", DType::float8_e4m3fn},
    {"e5m2 f8_e5m2 fp8_e5m2", DType::float8_e5m2},
    {"f16 fp16 half", DType::float16},
    {"bf16", DType::bfloat16},
    {"f32 fp32 single", DType::float32},
    {"f64 fp64 double", DType::float64},
    {"c64", DType::complex64},
    {"c128 cdouble", DType::complex128},
    {"f8_e4m3fnuz", DType::float8_e4m3fnuz},
    {"f8_e5m2fnuz", DType::float8_e5m2fnuz},
    {"f8_e8m0", DType::float8_e8m0fnu},
});

/// After "torch.", these are no longer ambiguous.
constexpr auto kTorchDTypeSpellings = std::to_array<Spelling<DType>>(
    {{"float", DType::float32}, {"int", DType::int32}, {"cfloat", DType::complex64}});

constexpr auto kAmbiguousDTypes = std::to_array<Spelling<std::string_view>>({
    {"float", "it is float32 in PyTorch and float64 in NumPy"},
    {"int", "it is int32 in PyTorch and int64 in NumPy"},
    {"complex cfloat", "it could be complex64 or complex128"},
    {"byte", "it is uint8 in PyTorch and int8 in NumPy"},
    {"fp8 float8", "it could be float8_e4m3fn or float8_e5m2"},
    {"i8", "it is int8 in safetensors and int64 in NumPy"},
    {"u8", "it is uint8 in safetensors and uint64 in NumPy"},
    {"f8", "it is float64 in NumPy, and elsewhere float8_e4m3fn or float8_e5m2"},
    {"b1 i1 i2 i4 u1 u2 u4 f2 f4 c8 c16", "its number counts bytes in NumPy and bits elsewhere"},
});

constexpr auto kSecondsInUnit = std::to_array<Spelling<double>>({
    {"us", 1e-6},
    {"ms msec millisecond milliseconds", 1e-3},
    {"s sec secs second seconds", 1},
    {"m min mins minute minutes", 60},
    {"h hr hrs hour hours", 3600},
    {"d day days", 86400},
});

constexpr auto kBytesInUnit = std::to_array<Spelling<double>>({
    {"b byte bytes", 1},
    {"k ki kib", 0x1p10},
    {"m mi mib", 0x1p20},
    {"g gi gib", 0x1p30},
    {"t ti tib", 0x1p40},
    {"kb", 1e3},
    {"mb", 1e6},
    {"gb", 1e9},
    {"tb", 1e12},
});

/// Reads amounts, each a number and its unit, from a folded text.
class AmountReader : detail::Scanner {
 public:
  using Scanner::Scanner;

  struct Amount {
    double number = 0;
    std::string_view unit;
  };

  bool is_done() { return peek() == '\0' && rest_.empty(); }

  std::optional<Amount> next() {
    if (at("-")) return std::nullopt;
    Amount amount;
    const auto [end, error] =
        std::from_chars(rest_.data(), rest_.data() + rest_.size(), amount.number);
    if (error != std::errc() || std::isnan(amount.number)) return std::nullopt;
    rest_.remove_prefix(end - rest_.data());
    peek();
    amount.unit = rest_.substr(0, rest_.find_first_not_of("abcdefghijklmnopqrstuvwxyz"));
    rest_.remove_prefix(amount.unit.size());
    return amount;
  }
};

/// Why an amount is wrong whatever its unit, or else `otherwise`.
std::string_view fault_of_amount(std::string_view text, std::string_view otherwise) {
  if (text.starts_with('-')) return "it is negative";
  if (text.find(',') == std::string_view::npos) return otherwise;
  return "a comma could mark decimals or thousands; use a point, or leave it out";
}

/// "h:mm:ss"
std::optional<double> seconds_on_clock(std::string_view text) {
  const std::size_t colon = text.find(':');
  if (colon == std::string_view::npos || text.size() != colon + 6 || text[colon + 3] != ':') {
    return std::nullopt;
  }
  const auto hours = detail::parse_number<unsigned>(text.substr(0, colon));
  const unsigned minutes = detail::parse_number<unsigned>(text.substr(colon + 1, 2)).value_or(60);
  const unsigned seconds = detail::parse_number<unsigned>(text.substr(colon + 4)).value_or(60);
  if (!hours || minutes >= 60 || seconds >= 60) return std::nullopt;
  return 3600.0 * *hours + 60 * minutes + seconds;
}

class DimsParser : detail::Scanner {
 public:
  DimsParser(std::string_view plain, std::string_view typed, const TextOrigin& origin)
      : Scanner(plain), typed_(typed), origin_(origin) {}

  Dims parse() {
    const std::string_view close = accept("torch.size([") ? "])"
                                   : accept("(")          ? ")"
                                   : accept("[")          ? "]"
                                                          : "";
    const auto is_at_end = [&] { return peek() == '\0' || (!close.empty() && at(close)); };
    Dims dims;
    char first_separator = '\0';
    while (!is_at_end()) {
      detail::check_ndim(origin_.op, dims.size() + 1);
      dims.push_back(size(first_separator == ','));
      if (is_at_end()) break;
      const char next = separator();
      if (next == 'x' && is_at_end()) refuse(kForms);
      if (first_separator != '\0' && next != first_separator) refuse("it mixes separators");
      first_separator = next;
    }
    if (rest_ != close) refuse("its brackets do not match");
    return dims;
  }

 private:
  static constexpr std::string_view kForms = "give whole numbers, as in 8x8 or 8,8";

  [[noreturn]] void refuse(std::string_view cause) const {
    refuse_text(origin_, typed_, "a shape", cause);
  }

  std::int64_t size(bool follows_comma) {
    const bool starts_with_zero = peek() == '0';
    const std::size_t begin = offset();
    std::int64_t value = 0;
    const std::errc error = accept_integer(value);
    if (error != std::errc()) {
      refuse(error == std::errc::result_out_of_range ? "a size overflows 64 bits" : kForms);
    }
    if (follows_comma && starts_with_zero && offset() > begin + 1) {
      refuse("a comma separates sizes, so leave out those between thousands");
    }
    return value;
  }

  char separator() {
    if (accept(",")) return ',';
    if (accept("x") || accept("*") || accept("\u00d7")) return 'x';
    if (text_[offset() - 1] != ' ') refuse(kForms);
    return ' ';
  }

  std::string_view typed_;
  TextOrigin origin_;
};

}  // namespace

DType parse_dtype(std::string_view name) { return parse_dtype(name, {"dtype"}); }

DType parse_dtype(std::string_view text, const TextOrigin& origin) {
  using detail::DTypeInfo;
  if (const auto* row = detail::find_dtype(&DTypeInfo::name, text)) return row->dtype;
  const std::string plain = folded(text);
  std::string_view name = plain;
  const std::size_t dot = name.rfind('.');
  const std::string_view library = name.substr(0, dot == std::string_view::npos ? 0 : dot);
  if (is_among(library, "torch np numpy jnp jax.numpy ml_dtypes sm stridemesh dtype sm.dtype")) {
    name.remove_prefix(dot + 1);
  }
  if (const auto* row = detail::find_dtype(&DTypeInfo::name, name)) return row->dtype;
  if (const auto dtype = look_up(kDTypeSpellings, name)) return *dtype;
  if (const auto dtype = look_up(kTorchDTypeSpellings, name); dtype && library == "torch") {
    return *dtype;
  }
  if (name.find_first_of("<=|") == 0) {  // Only NumPy marks the byte order.
    if (const auto* row = detail::find_dtype(&DTypeInfo::npy, name.substr(1))) return row->dtype;
  }
  if (const auto cause = look_up(kAmbiguousDTypes, name)) {
    detail::fail<TypeError>(origin.op, "the dtype ", in_quotes(text), " is ambiguous: ", *cause,
                            "; give its full name");
  }
  std::vector<std::string_view> names;
  names.reserve(detail::kDTypeTable.size());
  for (const DTypeInfo& row : detail::kDTypeTable) names.push_back(row.name);
  detail::fail<TypeError>(origin.op, "there is no dtype ", in_quotes(text), "; use one of ",
                          detail::join(names));
}

Dims parse_dims(std::string_view text, const TextOrigin& origin) {
  return DimsParser(folded(text), text, origin).parse();
}

Device parse_device(std::string_view text, const TextOrigin& origin) {
  const std::optional<detail::TypedDevice> device = detail::match_device(text);
  if (!device) refuse_text(origin, text, "a device", "give cpu, cuda or cuda:N");
  return {device->type, device->index.value_or(0)};
}

std::chrono::duration<double> parse_duration(std::string_view text, const TextOrigin& origin) {
  using Duration = std::chrono::duration<double>;
  const std::string plain = folded(text);
  const auto refuse = [&](std::string_view cause) {
    refuse_text(origin, text, "a duration", fault_of_amount(plain, cause));
  };
  if (const std::optional<double> seconds = seconds_on_clock(plain)) return Duration(*seconds);
  if (std::count(plain.begin(), plain.end(), ':') == 1) {
    refuse("it could be hours and minutes, or minutes and seconds; give units, as in 1m30s");
  }
  AmountReader reader(plain);
  double seconds = 0;
  double last_unit = HUGE_VAL;
  do {
    const auto amount = reader.next();
    if (!amount) refuse("give seconds, or a number with a unit, as in 500ms, 30s or 2min");
    if (amount->unit.empty()) {
      if (!std::isinf(last_unit) || !reader.is_done()) refuse("each number needs a unit");
      return Duration(amount->number);
    }
    const std::optional<double> unit = look_up(kSecondsInUnit, amount->unit);
    if (!unit) refuse(concat("the unit '", amount->unit, "' is none of us, ms, s, min, h and d"));
    if (*unit >= last_unit) refuse("each unit must be smaller than the one before");
    seconds += amount->number * *unit;
    last_unit = *unit;
  } while (!reader.is_done());
  return Duration(seconds);
}

std::int64_t parse_bytes(std::string_view text, const TextOrigin& origin) {
  const std::string plain = folded(text);
  // A double would round the largest of these.
  if (const auto exact = detail::parse_number(plain); exact && *exact >= 0) return *exact;
  const auto refuse = [&](std::string_view cause) {
    refuse_text(origin, text, "a size", fault_of_amount(plain, cause));
  };
  AmountReader reader(plain);
  const auto amount = reader.next();
  if (!amount || !reader.is_done()) refuse("give bytes, or a size such as 2GB or 64MiB");
  const std::optional<double> unit = amount->unit.empty() ? 1 : look_up(kBytesInUnit, amount->unit);
  if (!unit) refuse(concat("there is no unit '", amount->unit, "'; give one such as MB or MiB"));
  const double bytes = amount->number * *unit;
  if (bytes >= 0x1p63) refuse("it overflows 64 bits");
  if (*unit == 1 && bytes != std::floor(bytes)) refuse("a fraction needs a unit, as in 1.5GB");
  return std::llround(bytes);
}

bool parse_switch(std::string_view text, const TextOrigin& origin) {
  const std::optional<bool> is_on = detail::match_switch(text);
  if (!is_on)
    refuse_text(origin, text, "a switch", "give 1, on, true or yes, or 0, off, false or no");
  return *is_on;
}

std::string detail::folded(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  std::string plain(text.substr(0, text.find_last_not_of(kSpace) + 1));
  for (char& letter : plain) {  // std::tolower would follow the program's locale.
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return plain;
}

void detail::refuse_text(const TextOrigin& origin, std::string_view text, std::string_view kind,
                         std::string_view cause) {
  fail<ValueError>(origin.op, "cannot read ", origin.name, origin.name.empty() ? "" : "=",
                   in_quotes(text), " as ", kind, ": ", cause);
}

std::optional<detail::TypedDevice> detail::match_device(std::string_view text) {
  constexpr auto kTypes = std::to_array<Spelling<DeviceType>>(
      {{"cpu", DeviceType::cpu}, {"cuda gpu", DeviceType::cuda}});
  const std::string_view::size_type colon = text.find(':');
  const std::optional<DeviceType> type = look_up(kTypes, folded(text.substr(0, colon)));
  if (!type) return std::nullopt;
  if (colon == std::string_view::npos) return TypedDevice{*type, std::nullopt};
  const int index = parse_number<int>(folded(text.substr(colon + 1))).value_or(-1);
  if (index < 0 || (index > 0 && type == DeviceType::cpu)) return std::nullopt;
  return TypedDevice{*type, type == DeviceType::cpu ? std::nullopt : std::optional(index)};
}

std::optional<bool> detail::match_switch(std::string_view text) {
  constexpr auto kStates =
      std::to_array<Spelling<bool>>({{"1 on true yes y", true}, {"0 off false no n", false}});
  const std::string plain = folded(text);
  return plain.empty() ? std::optional(false) : look_up(kStates, plain);
}

std::optional<std::string_view> detail::environment_text(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr || folded(value).empty()) return std::nullopt;
  return value;
}

bool detail::environment_switch(const char* variable, bool fallback) {
  const std::optional<std::string_view> text = environment_text(variable);
  return text ? parse_switch(*text, {"init", variable}) : fallback;
}

}  // namespace stridemesh
