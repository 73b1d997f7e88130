"""The generated type stub against the real module."""

import ast
import runpy
import sys
from pathlib import Path
from typing import Any

import stridemesh as sm

from jobs import BUILD_DIR, succeed


def public_names(body: list[ast.stmt]) -> dict[str, ast.stmt]:
    found = {}
    for node in body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
        name = getattr(target, "id", getattr(target, "name", "_"))
        if not name.startswith("_"):
            found[name] = node
    return found


def test_the_stub_has_every_name_and_every_function_a_docstring() -> None:
    def compare(owner: Any, body: list[ast.stmt]) -> None:
        stated = public_names(body)
        assert stated.keys() == {name for name in vars(owner) if not name.startswith("_")}
        for name, node in stated.items():
            if isinstance(node, ast.ClassDef) and name != "DType":
                compare(getattr(owner, name), node.body)
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.decorator_list:
                assert ast.get_docstring(node), name

    stub = Path(sm._core.__file__).with_name("_core.pyi")
    compare(sm._core, ast.parse(stub.read_text()).body)


def test_results_have_the_types_that_the_stub_gives() -> None:
    program = Path(__file__).with_name("typed_use.py")
    runpy.run_path(str(program))
    succeed(sys.executable, "-m", "mypy", "--strict", "--cache-dir", BUILD_DIR / "mypy", program)
