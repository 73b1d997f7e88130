#include <algorithm>
#include <bit>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/foreign/pickled_value.h>

namespace stridemesh::detail {
namespace {

/// Of an integer in two's complement. The states of random generators have 128 bits.
std::string to_decimal(std::string_view bytes) {
  const bool is_negative = (bytes.back() & 0x80) != 0;
  std::string digits(1, 0);  // From the lowest.
  const auto multiply_add = [&](int factor, int carry) {
    for (std::size_t k = 0; k < digits.size() || carry > 0; ++k, carry /= 10) {
      if (k == digits.size()) digits.push_back(0);
      carry += digits[k] * factor;
      digits[k] = static_cast<char>(carry % 10);
    }
  };
  for (std::size_t k = bytes.size(); k-- > 0;) {
    multiply_add(256, static_cast<unsigned char>(is_negative ? ~bytes[k] : bytes[k]));
  }
  if (is_negative) multiply_add(1, 1);
  for (char& digit : digits) digit += '0';
  if (is_negative) digits += '-';
  return {digits.rbegin(), digits.rend()};
}

std::string hex_of_bytes(const Pickled& value) {
  std::string hex;
  for (std::size_t k = 0; k < value.text.size(); ++k) {
    unsigned byte = static_cast<unsigned char>(value.text[k]);
    if (value.kind == Pickled::Kind::latin1 && byte >= 0x80 && k + 1 < value.text.size()) {
      byte = (byte & 3) << 6 | (value.text[++k] & 0x3f);
    }
    hex += "0123456789abcdef"[byte / 16];
    hex += "0123456789abcdef"[byte % 16];
  }
  return hex;
}

class ValueWriter {
 public:
  explicit ValueWriter(Pickle& pickle) : pickle_(pickle) {}

  std::string take() { return std::move(json_); }

  void write(const Pickled& value, int depth) {
    constexpr std::size_t kLongestInteger = 255;  // The conversion is quadratic.
    pickle_.check_depth(depth);
    switch (value.kind) {
      case Kind::none:
        return put("null");
      case Kind::boolean:
        return put(value.number != 0 ? "true" : "false");
      case Kind::integer:
        return put(std::to_string(value.number));
      case Kind::real:
        return put(StateValue(std::bit_cast<double>(value.number)).json());
      case Kind::big_integer:
        if (value.text.size() > kLongestInteger) return put_tagged("unreadable", "builtins.int");
        return put(to_decimal(value.text));
      case Kind::string:
        pickle_.spend(value.text.size());
        if (!is_utf8(value.text)) return put_tagged("unreadable", "builtins.str");
        return put(json_string(value.text));
      case Kind::bytes:
      case Kind::latin1:
        return put_tagged("bytes", hex_of_bytes(value));
      case Kind::list:
        return write_items(value, "[", "]", depth);
      case Kind::tuple:
        return write_items(value, R"({"$tuple": [)", "]}", depth);
      case Kind::set:
        return write_items(value, R"({"$set": [)", "]}", depth);
      case Kind::counter:
        return write_pairs(value, R"({"$counter": [)", depth);
      case Kind::dict:
        if (has_plain_keys(value)) return write_items(value, "{", "}", depth);
        return write_pairs(value, R"({"$dict": [)", depth);
      default:
        return write_object(value);
    }
  }

 private:
  using Kind = Pickled::Kind;

  void put(std::string_view text) {
    pickle_.spend(text.size());
    json_ += text;
  }
  void put_tagged(std::string_view tag, std::string_view text) {
    put(concat("{\"$", tag, "\": ", json_string(text), "}"));
  }

  bool has_plain_keys(const Pickled& dict) {
    for (std::size_t k = 0; k < dict.items.size(); k += 2) {
      const Pickled& key = *dict.items[k];
      pickle_.spend(1 + key.text.size());
      if (key.kind != Kind::string || key.text.starts_with('$') || !is_utf8(key.text)) return false;
    }
    return true;
  }

  void write_items(const Pickled& value, std::string_view open, std::string_view close, int depth) {
    put(open);
    for (std::size_t k = 0; k < value.items.size(); ++k) {
      if (k > 0) put(value.kind == Kind::dict && k % 2 == 1 ? ": " : ", ");
      write(*value.items[k], depth + 1);
    }
    put(close);
  }

  void write_pairs(const Pickled& value, std::string_view open, int depth) {
    put(open);
    for (std::size_t k = 0; k < value.items.size(); ++k) {
      put(k == 0 ? "[" : (k % 2 == 0 ? ", [" : ", "));
      write(*value.items[k], depth + 1);
      if (k % 2 == 1) put("]");
    }
    put("]}");
  }

  void write_object(const Pickled& value) {
    if (const DTypeInfo* const dtype = value.dtype()) return put_tagged("dtype", dtype->name);
    if (value.maker_in("torch") == "device") {
      const Pickled& arguments = *value.items[1];
      std::string name(pickle_.string(pickle_.item(arguments, 0, "a device"), "a device"));
      if (arguments.items.size() > 1) {
        name += concat(":", pickle_.count(*arguments.items[1], "a device"));
      }
      return put_tagged("device", name);
    }
    put_tagged("unreadable", is_pickled_tensor(value) ? "torch.Tensor" : value.type_name());
  }

  Pickle& pickle_;
  std::string json_;
};

}  // namespace

StateValue to_state_value(Pickle& pickle, const Pickled& value) {
  ValueWriter writer(pickle);
  writer.write(value, 0);
  return StateValue::from_json(writer.take());
}

bool is_pickled_tensor(const Pickled& value) {
  return value.maker_in("torch._utils").starts_with("_rebuild") ||
         value.maker_in("torch._tensor").starts_with("_rebuild");
}

}  // namespace stridemesh::detail
