"""The runner must notice a snippet that is wrong, and must not pass one over."""

import pytest

import test_snippets
import without_running
from pages import read_snippets


def read(folder, text):
    page = folder / "page.md"
    page.write_text(text.replace("~~~", "```"))
    return read_snippets(page)


def test_hidden_code_surrounds_its_block_and_a_later_block_continues_it(tmp_path):
    first = "<!-- test: ranks=2\nbefore\n...\nafter\n-->\n~~~python\none\n~~~\n"
    other = "- A list:\n  ~~~console\n  $ echo a\n  a\n  ~~~\n"
    python, shell = read(tmp_path, first + other + "<!-- test: continue -->\n~~~python\ntwo\n~~~\n")
    assert python.text.split() == ["before", "one", "after", "two"]
    assert (python.name, python.options) == ("page.md:7", {"ranks": "2"})
    assert (shell.text.strip(), shell.output) == ("echo a", ["a"])


@pytest.mark.parametrize(
    "text",
    [
        "~~~bash\nls\n~~~\n",
        "<!-- test: rank=2 -->\n~~~sh\nls\n~~~\n",
        "<!-- test: skip -->\n~~~sh\nls\n~~~\n",
        "<!-- test: ranks=2 -->\nWords.\n~~~sh\nls\n~~~\n",
    ],
)
def test_a_block_that_would_not_run_as_meant_is_an_error(tmp_path, text):
    with pytest.raises(ValueError, match="page.md"):
        read(tmp_path, text)


@pytest.mark.parametrize("commands", ["false; echo a-b c", "echo c a-b", "echo a-b"])
def test_a_failure_or_another_output_is_noticed(tmp_path, request, commands):
    (snippet,) = read(tmp_path, f"~~~console\n$ {commands}\na...b\nc\n~~~\n")
    with pytest.raises(pytest.fail.Exception):
        test_snippets.test_shell(snippet, tmp_path, request)


@pytest.mark.parametrize(
    "line",
    ["tests/absent.sh", "bench/run.sh --absent", "stridemesh run --absent", "STRIDEMESH_{}=1 ls"],
)
def test_a_skipped_block_must_name_what_exists(line):
    with pytest.raises(AssertionError, match="(?i)absent"):
        without_running.check_shell(line.format("ABSENT"), test_snippets.COMMAND)
