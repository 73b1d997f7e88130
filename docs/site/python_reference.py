"""Lists the public names of the Python package for autodoc, by topic."""

import importlib
import re
from collections import defaultdict
from types import ModuleType
from typing import Any, Union

import stridemesh as sm
from docutils import nodes
from sphinx.addnodes import desc_content, pending_xref
from sphinx.application import Sphinx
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
    # autodoc does not find the signatures of nanobind's constructors.
    forms = re.findall(r"^__init__\(self(?:, )?(.*)\) -> None", value.__init__.__doc__ or "", re.M)
    text = f".. autoclass:: {name}" + (f"({forms[0]})" if forms else "")
    text += "\n   :members:\n   :undoc-members:\n"
    if len(forms) > 1:
        text += "   :special-members: __init__\n"
    if value in (sm.DenseTensor, sm.DistTensor):
        ops = [n for n in public_names(value) if hasattr(sm, n) and callable(getattr(value, n))]
        links = ", ".join(f":py:func:`{op} <stridemesh.{op}>`" for op in ops)
        text += f"   :exclude-members: {', '.join(ops)}\n\n"
        text += f"These functions are also its methods: {links}.\n"
    return text + "\n"


def page(module: ModuleType, names: list[str]) -> str:
    head = f".. currentmodule:: {module.__name__}\n\n"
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


def tidy_signature(_: Sphinx, kind: str, *rest: object) -> tuple[str, str] | None:
    """nanobind gives properties a signature, and methods a `self`."""
    parameters, result = rest[-2:]
    if parameters is None:
        return None
    if kind in ("property", "attribute"):
        return "", ""
    return re.sub(r"^\(self(, /)?(, )?", "(", parameters), result


def tidy_types(_: Sphinx, domain: str, kind: str, content: desc_content) -> None:
    """Shows the stub's private aliases, such as `_Tensor`, and all classes by plain names."""
    prefix = r"^(stridemesh(\.torch)?\._\w+\.|collections\.abc\.|_(?=[A-Z]))"
    for signature in content.parent[:-1] if domain == "py" else []:
        for link in list(signature.findall(pending_xref)):
            link[:] = [nodes.Text(re.sub(prefix, "", link.astext()))]
            if link["reftarget"] == "bool":  # It would lead to the dtype.
                link.replace_self(link.children)
