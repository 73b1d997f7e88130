"""Lists the public names of the Python package for autodoc, by topic."""

import importlib
import re
from collections import defaultdict
from types import ModuleType
from typing import Any, Union

import stridemesh as sm
from sphinx.ext.autodoc.mock import _MockObject, mock
from sphinx.ext.napoleon import Config, GoogleDocstring

# A stand-in spares the site 4 GiB of PyTorch. Annotations need it to support `|`.
MOCKED = ["torch", "stridemesh.torch._version"]
_MockObject.__or__ = lambda left, right: Union[left, right]  # noqa: UP007
_MockObject.__ror__ = lambda right, left: Union[left, right]  # noqa: UP007

# Napoleon is called by hand, since as an extension it fails on nanobind's members.
GOOGLE_STYLE = Config(
    napoleon_use_rtype=False,
    napoleon_use_ivar=True,
    napoleon_custom_sections=[("Aliases", "returns_style"), ("Communicates", "returns_style")],
)

OWN_TOPICS = {
    "package": {"title": "The package", "manual": ["python"]},
    "torch": {"title": "stridemesh.torch", "manual": ["pytorch", "weight-sync", "checkpoints"]},
}


def public_names(holder: object) -> list[str]:
    return [name for name in dir(holder) if not name.startswith("_")]


def entry(module: ModuleType, name: str) -> str:
    value = getattr(module, name)
    if not isinstance(value, type):
        return f".. autofunction:: {name}\n\n"
    text = f".. autoclass:: {name}\n   :members:\n   :undoc-members:\n"
    if value in (sm.DenseTensor, sm.DistTensor):
        ops = [method for method in public_names(value) if hasattr(sm, method)]
        links = ", ".join(f":py:func:`{op} <stridemesh.{op}>`" for op in ops)
        text += f"   :exclude-members: {', '.join(ops)}\n\n"
        text += f"These functions are also its members: {links}.\n"
    return text + "\n"


def page(module: ModuleType, names: list[str]) -> str:
    head = f".. highlight:: python\n.. currentmodule:: {module.__name__}\n\n"
    return head + "".join(entry(module, name) for name in names)


def pages(topics: dict[str, Any], topic_in_cpp: dict[str, str]) -> dict[str, str]:
    """Returns the text of each page. A name that has no topic goes to that of the package."""
    topic_of = topic_in_cpp | {n: key for key in topics for n in topics[key].get("python", [])}
    names = defaultdict(list)
    for name in public_names(sm):
        if isinstance(getattr(sm, name), sm.DType):
            continue  # The class lists them.
        usual = "gradients" if name.endswith("_grad") else topic_of.get(name[:-1], "package")
        names[topic_of.get(name, usual)].append(name)

    with mock(MOCKED):
        smt = importlib.import_module("stridemesh.torch")
    return {
        "package": ".. automodule:: stridemesh\n\n" + page(sm, names["package"]),
        **{topic: page(sm, names[topic]) for topic in topics if names[topic]},
        "torch": ".. automodule:: stridemesh.torch\n\n" + page(smt, smt.__all__),
    }


def tidy_docstring(*arguments: object) -> None:
    """Drops nanobind's second list of an overloaded function's signatures, and reads the rest."""
    lines = arguments[-1]
    kept = [line for line in lines if not re.match(r"Overloaded function\.|\d+\. ``", line)]
    # To reStructuredText, a bare name such as copy_ would be a link.
    bare_name = r"(^\s*(?:>>>|\.\.\.).*|`[^`]*`)|(?<=[a-z])_(?=[\s.,:;]|$)"
    kept = [re.sub(bare_name, lambda match: match[1] or r"\_", line) for line in kept]
    lines[:] = GoogleDocstring(kept, GOOGLE_STYLE).lines()


def tidy_signature(*arguments: object) -> tuple[str, ...]:
    """Shows the stub's private aliases, such as `_Tensor`, and all classes by plain names."""
    prefix = r"\b(stridemesh(\.torch)?\._\w+\.|collections\.abc\.|_(?=[A-Z]))"
    return tuple(text and re.sub(prefix, "", text) for text in arguments[-2:])
