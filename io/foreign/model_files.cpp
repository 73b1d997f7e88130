#include <algorithm>
#include <array>

#include <stridemesh/io/foreign/model_files.h>
#include <stridemesh/io/format/file.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/json.h>

namespace stridemesh::detail {
namespace {

bool is_model_file(const std::string& name) {
  constexpr auto kEndings = std::to_array<std::string_view>(
      {".json", ".txt", ".model", ".spm", ".tiktoken", ".jinja", ".py"});
  if (name.starts_with('.') || name.find(".index.") != std::string::npos) return false;
  return name.starts_with("tokenizer.model") ||
         std::ranges::count(kEndings, std::filesystem::path(name).extension().native()) > 0;
}

/// A string, or else one character. Configs may hold Infinity, which JSON parsers refuse, and
/// editing the text also keeps their layout.
std::string_view take_json_token(std::string_view& rest) {
  std::size_t end = 1;
  if (rest.starts_with('"')) {
    while (end < rest.size() && rest[end] != '"') end += rest[end] == '\\' ? 2 : 1;
    ++end;
  }
  const std::string_view token = rest.substr(0, end);
  rest.remove_prefix(token.size());
  return token;
}

/// Takes the rest of a member, up to the comma or brace after it.
std::string_view take_json_member(std::string_view& rest) {
  const std::string_view all = rest;
  for (int depth = 0; !rest.empty() && (depth > 0 || (rest[0] != ',' && rest[0] != '}'));) {
    const std::string_view token = take_json_token(rest);
    if (token == "{" || token == "[") ++depth;
    if (token == "}" || token == "]") --depth;
  }
  return all.substr(0, all.size() - rest.size());
}

std::string edited_config(std::string_view rest, const ConfigChanges& changes) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::string edited;
  while (!rest.empty()) {
    const std::string_view token = take_json_token(rest);
    const auto is_key = [&](std::string_view key) {
      return token == key && rest.find_first_not_of(kSpace) == rest.find(':');
    };
    if (changes.is_dequantized && is_key("\"quantization_config\"")) {
      take_json_member(rest);
      edited.resize(edited.find_last_not_of(kSpace) + 1);
      if (edited.ends_with(',')) {
        edited.pop_back();
      } else if (rest.starts_with(',')) {
        rest.remove_prefix(1);
      }
      continue;
    }
    edited += token;
    if (changes.dtype && (is_key("\"dtype\"") || is_key("\"torch_dtype\""))) {
      std::string member(take_json_member(rest));
      for (const std::string_view old :
           {"\"float16\"", "\"bfloat16\"", "\"float32\"", "\"float64\""}) {
        const std::size_t at = member.find(old);
        if (at != std::string::npos)
          member.replace(at + 1, old.size() - 2, to_string(*changes.dtype));
      }
      edited += member;
    }
  }
  return edited;
}

}  // namespace

std::vector<std::string> copy_model_files(std::string_view op, const std::filesystem::path& from,
                                          const std::filesystem::path& to,
                                          const ConfigChanges& changes) {
  std::vector<std::string> names = names_in(from);
  std::erase_if(names, [&](const std::string& name) {
    std::error_code ignored;
    return !is_model_file(name) || !std::filesystem::is_regular_file(from / name, ignored);
  });
  for (const std::string& name : names) {
    const File source(op, from / name);
    const File copy(op, to / name, File::Mode::create);
    const bool is_config = name == "config.json" && source.size() <= kLongestJson;
    const std::int64_t step = is_config ? kLongestJson : 1 << 20;
    for (std::int64_t at = 0; at < source.size(); at += step) {
      std::string text = source.read_text(at, std::min(step, source.size() - at));
      if (is_config) text = edited_config(text, changes);
      copy.write(at, std::as_bytes(std::span(text)));
    }
    copy.sync();
  }
  return names;
}

}  // namespace stridemesh::detail
