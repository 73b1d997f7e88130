"""Joins the C++ snippets into one program, since most of a compile goes to the headers.

Its first argument names the snippet to run.
"""

import re

from pages import Snippet

INCLUDE = re.compile(r"^#include .*", re.MULTILINE)
HEADERS = ["<cmath>", "<cstring>", "<iostream>", "<map>", "<stridemesh/stridemesh.h>"]

PRELUDE = """
namespace sm = stridemesh;
#define CHECK(...) \\
  if (!(__VA_ARGS__)) throw std::logic_error("false: " #__VA_ARGS__)
"""

MAIN = """
int main(int argc, char** argv) {
  const std::map<std::string, int (*)(int, char**)> snippets{%s};
  const std::string name = argv[1];
  argv[1] = argv[0];
  return snippets.at(name)(argc - 1, argv + 1);
}
"""


def is_gtest(snippet: Snippet) -> bool:
    return "TEST(" in snippet.text


def _definition(snippet: Snippet) -> str:
    """Ends with the function `run`."""
    is_whole = is_gtest(snippet) or "int main(" in snippet.text
    outside, inside = "", ""
    for part in snippet.parts:
        # Errors in hidden code get the line of the block too.
        place = f'#line {part.line} "{snippet.page}"\n'
        shown = place + part.before + place + part.code
        if is_whole:
            outside += shown + part.after
        elif part.is_global:
            outside += shown
            inside += part.after
        else:
            inside += shown + part.after

    if is_gtest(snippet):
        tests = ":".join(map(".".join, re.findall(r"TEST\((\w+), (\w+)\)", outside)))
        inside = f'GTEST_FLAG_SET(filter, "{tests}");\nreturn sm::test::run_tests(argc, argv);'
    elif is_whole:
        # Only the real main() may leave out its return statement.
        outside = outside.replace("int main(", "void main(")
        inside = "main();" if "main()" in outside else "main(argc, argv);"
    else:
        inside = f"const sm::Context ctx = sm::init(argc, argv);\n{{\n{inside}}}"
    return INCLUDE.sub("", f"{outside}\nint run(int argc, char** argv) {{\n{inside}\nreturn 0;\n}}")


def source(snippets: list[Snippet]) -> str:
    includes = [f"#include {header}" for header in HEADERS]
    includes += [line for snippet in snippets for line in INCLUDE.findall(snippet.text)]
    spaces = [f"namespace s{k} {{\n{_definition(s)}\n}}" for k, s in enumerate(snippets)]
    table = ", ".join(f'{{"{s.name}", s{k}::run}}' for k, s in enumerate(snippets))
    return "\n".join([*dict.fromkeys(includes), PRELUDE, *spaces, MAIN % table])


def project(snippets: list[Snippet]) -> str:
    has_tests = any(map(is_gtest, snippets))
    return f"""
        cmake_minimum_required(VERSION 3.22)
        project(snippets LANGUAGES CXX)
        set(CMAKE_UNITY_BUILD ON)
        find_package(stridemesh REQUIRED {"COMPONENTS testing" if has_tests else ""})
        add_executable(snippets snippets.cpp)
        target_link_libraries(snippets stridemesh::{"testing" if has_tests else "stridemesh"})
    """
