"""Finds the public docstrings of a module, checks their form and runs their examples."""

import contextlib
import doctest
import inspect
import io
import os
import re
import sys
import threading
import traceback
import types
from collections.abc import Iterator

SIGNATURE = re.compile(r"^\w+\((.*)\) -> .*\n?", re.MULTILINE)


def public_objects(module: types.ModuleType) -> dict[str, object]:
    """The functions and classes of a module, and the methods and properties of those classes."""
    found: dict[str, object] = {}
    for name in dir(module):
        value = getattr(module, name)
        if name.startswith("_") or not callable(value):
            continue
        found[name] = value
        for member, own in vars(value).items() if isinstance(value, type) else ():
            is_public = not member.startswith("_") or member in ("__getitem__", "__setitem__")
            if is_public and (callable(own) or isinstance(own, property)):
                found[f"{name}.{member}"] = own
    return found


def parameters_of(value: object) -> set[str]:
    function = vars(value).get("__init__", object.__init__) if isinstance(value, type) else value
    if inspect.isfunction(function):
        return set(inspect.signature(function).parameters) - {"self"}
    # nanobind puts a line for each overload before the text. `more` continues a list of dims.
    lists = SIGNATURE.findall(function.__doc__ or "")
    return set(re.findall(r"(\w+): ", " ".join(lists))) - {"more"}


def text_of(value: object) -> str:
    return inspect.cleandoc(SIGNATURE.sub("", value.__doc__ or ""))


def faults_in(value: object) -> Iterator[str]:
    text = text_of(value)
    summary = text.partition("\n\n")[0]
    if len(summary.split()) < 4 or not summary.endswith("."):
        yield "does not begin with a sentence"
    if isinstance(value, property):
        return
    arguments = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    described = set(re.findall(r"^    \**(\w+): \S", arguments, re.MULTILINE))
    for name in sorted(parameters_of(value) - described):
        yield f"does not describe `{name}`"
    if "\nExample:\n" not in text or not doctest.DocTestParser().get_examples(text):
        yield "has no example"


class _OutputOfEachThread(threading.local):
    """doctest's own runner would mix up what the ranks print."""

    def __init__(self) -> None:
        self.text = io.StringIO()

    def write(self, text: str) -> int:
        return self.text.write(text)

    def flush(self) -> None:
        pass


@contextlib.contextmanager
def example_in(folder: os.PathLike[str]) -> Iterator[None]:
    before = os.getcwd()
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    try:
        with contextlib.redirect_stdout(_OutputOfEachThread()):
            yield
    finally:
        os.chdir(before)


def run_example(text: str, names: dict[str, object], compares: bool = True) -> None:
    """Runs inside example_in(). Only rank 0 `compares`, but any rank fails if it raises."""
    for step in doctest.DocTestParser().get_examples(text):
        output = sys.stdout.text = io.StringIO()
        try:
            exec(compile(step.source, "<example>", "single"), names)
        except Exception as error:
            if step.exc_msg is None:
                raise
            output.write(traceback.format_exception_only(error)[-1])
        shown, printed = step.exc_msg or step.want, output.getvalue()
        is_right = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
        assert is_right or not compares, f"{step.source}printed\n{printed}and not\n{shown}"
