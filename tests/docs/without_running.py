"""What can be checked of a snippet that CI cannot run."""

import ast
import functools
import importlib
import re
import shlex
import subprocess
from pathlib import Path

from pages import SOURCE_DIR

FOLDERS = [p for p in SOURCE_DIR.iterdir() if p.is_dir() and not re.match(r"build|\.git$", p.name)]
MODULES = {"sm": "stridemesh", "smt": "stridemesh.torch"}


@functools.cache
def _all_sources() -> str:
    files = [*SOURCE_DIR.iterdir(), *(file for folder in FOLDERS for file in folder.rglob("*"))]
    code = [file for file in files if file.is_file() and file.suffix != ".md"]
    return "".join(file.read_text(errors="ignore") for file in code)


def check_python(code: str) -> None:
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and (module := MODULES.get(ast.unparse(node.value))):
            assert hasattr(importlib.import_module(module), node.attr), ast.unparse(node)


def _known_options(words: list[str], command: Path) -> str | None:
    """A text that names every option of a command line, if the program is one of ours."""
    if Path(words[0]).name == "stridemesh":
        return subprocess.check_output([command, words[1], "--help"], text=True)
    script = SOURCE_DIR / words[0]
    # A program in a build folder is no script, and tests/run.sh passes its options to ctest.
    if script.is_file() and not words[0].startswith("build") and "tests/run.sh" not in words:
        beside = [script, *script.parent.glob("*.py")]
        return "".join(file.read_text() for file in beside)
    return None


def check_shell(code: str, command: Path) -> None:
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    for variable in re.findall(r"STRIDEMESH_\w+", code):
        assert variable in _all_sources(), f"nothing reads {variable}"
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for word in words:
            folder, slash, _ = word.partition("/")
            if slash and SOURCE_DIR / folder in FOLDERS and folder != "dist":  # Wheels go to dist/.
                assert any(SOURCE_DIR.glob(word.rstrip("/"))), f"{word} does not exist"
        while words and re.fullmatch(r"\w+=.*|python3?|sudo", words[0]):
            del words[0]
        if words and (known := _known_options(words, command)) and "launch" not in words:
            for option in re.findall(r" (--[\w-]+)", " ".join(words)):
                assert option in known, f"{words[0]} has no option {option}"
