"""Reads the snippets of the manual. test_snippets.py runs them.

Every `python`, `cpp`, `cmake`, `sh` and `console` block is run, in an empty folder of its own. An
HTML comment just before a block, which readers do not see, can give it options and hidden code:

    <!-- test: ranks=2
    x = sm.arange(4, mesh=sm.ProcessMesh(ctx, (2,)), placements="S0")
    ...
    assert y.tolist() == [3, 2, 1, 0]
    -->
    ```python
    y = x.flip(0)
    ```

The line `...` stands for the block. Without it, all of the hidden code comes first.

    ranks=N        Python or C++: run on N ranks, under `stridemesh launch`. The default is one.
    torchrun=N     Python: run as N ranks of a PyTorch job. Use it for one rank too.
    continue       Go on in the program of the page's previous block in this language.
    global         C++: the block lies outside any function. The code after `...` lies in one.
    args="a b"     C++: the arguments of main().
    file=NAME      Later shell blocks find this block as the script or the program NAME.
    fails          The program must exit with an error.
    skip="reason"  CI cannot run it. It is still compiled or parsed, and its names must exist.
    output         On a `text` block: the previous snippet prints these lines, in this order.
                   `...` matches any text. If the comment has hidden code, that Python program
                   prints them instead.

    python   A block with `import stridemesh as sm` is a whole program. Any other is given `np`,
             `sm` and `ctx`, and with torchrun=N also `torch`, `dist`, `smt`, a process group and
             the module `samples`.
    cpp      A block with main() or TEST() is a whole program. Any other is given `sm` and `ctx`.
    cmake    It is configured against the installed package.
    sh       It sees the installed command, the checkout's folders, `build/` and `my.npy`.
    console  The same, for lines that begin with `$ `. The other lines are their output.
"""

import re
import shlex
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

SOURCE_DIR = Path(__file__).resolve().parents[2]
PAGES = sorted([*SOURCE_DIR.glob("[RC]*.md"), *SOURCE_DIR.glob("docs/*.md")])

RUN = {"python", "cpp", "cmake", "sh", "console"}
NOT_RUN = {"", "text", "json"}
OPTIONS = {"ranks", "torchrun", "continue", "global", "args", "file", "fails", "skip", "output"}

BLOCK = re.compile(
    r"(?:<!-- test:(?P<options>[^\n]*?)(?:\n(?P<hidden>(?:(?!-->).)*))?-->\s*?)?"
    r"^(?P<indent> *)```(?P<language>[^\n]*)\n(?P<code>.*?)^(?P=indent)```",
    re.DOTALL | re.MULTILINE,
)


@dataclass
class Part:
    """One block, with the hidden code around it."""

    line: int
    before: str
    code: str
    after: str
    is_global: bool = False


@dataclass
class Snippet:
    page: Path
    language: str
    options: dict[str, str]
    parts: list[Part]
    output: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.page.name}:{self.parts[0].line}"

    @property
    def text(self) -> str:
        return "".join(part.before + part.code + part.after for part in self.parts)


def _split_console(code: str) -> tuple[str, list[str]]:
    command = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.MULTILINE)
    return "".join(command.findall(code)), command.sub("", code).splitlines()


def read_snippets(page: Path) -> list[Snippet]:
    text = page.read_text()
    blocks = list(BLOCK.finditer(text))
    if sum(block["options"] is not None for block in blocks) != text.count("<!-- test:"):
        raise ValueError(f"{page.name} has a test comment that no block follows")

    snippets: list[Snippet] = []
    for block in blocks:
        line = text.count("\n", 0, block.start("code")) + 1
        language, code = block["language"], textwrap.dedent(block["code"])
        options = dict(word.partition("=")[::2] for word in shlex.split(block["options"] or ""))
        if unknown := options.keys() - OPTIONS | {language} - RUN - NOT_RUN:
            raise ValueError(f"{page.name}:{line} has the unknown option or language {unknown}")
        if options.get("skip") == "":
            raise ValueError(f"{page.name}:{line} is skipped without a reason")
        hidden = textwrap.dedent(block["hidden"] or "")
        before, _, after = f"\n{hidden}".partition("\n...\n")
        part = Part(line, before + "\n", code, after, "global" in options)

        if "output" in options and hidden.strip():
            part.code = ""
            snippets.append(Snippet(page, "python", options, [part], code.splitlines()))
        elif "output" in options:
            snippets[-1].output += code.splitlines()
        elif "continue" in options:
            [s for s in snippets if s.language == language][-1].parts.append(part)
        elif language == "console":
            part.code, output = _split_console(code)
            snippets.append(Snippet(page, "sh", options, [part], output))
        elif language in RUN:
            snippets.append(Snippet(page, language, options, [part]))
    return snippets


def prose(page: Path) -> str:
    return BLOCK.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
