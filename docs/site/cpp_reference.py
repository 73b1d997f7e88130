"""Runs Doxygen on the public headers, and arranges its XML by header for Breathe.

A comment serves its own declaration, and those after it that are its overloads or that it names.
Such a family is shown as a run of signatures above one text. `@private` hides a declaration that
is public only for the library's sake.
"""

import re
import subprocess
import xml.etree.ElementTree as ET
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.addnodes import desc_content
from sphinx.application import Sphinx
from sphinx.util import logging

log = logging.getLogger(__name__)

DESCRIPTIONS = ("briefdescription", "detaileddescription")
SECTION = """
{heading}
{line}

.. rst-class:: header

`<stridemesh/{header}>`

.. doxygenfile:: {header}
   :sections: briefdescription detaileddescription innerclass func public-func
{concepts}
"""
CONCEPT = """
.. cpp:concept:: template<class T> {name}

   {text}
"""


def place(item: ET.Element) -> tuple[str, int]:
    location = item.find("location").attrib
    return location["file"], int(location.get("line", 0))


def comment(item: ET.Element) -> str:
    return " ".join(text for tag in DESCRIPTIONS for text in item.find(tag).itertext()).strip()


def is_shown(member: ET.Element) -> bool:
    declaration = member.findtext("name") + member.findtext("argsstring", "")
    is_implied = re.search("^~|^detail::|=(default|delete)$", declaration)
    return member.get("prot") == "public" and bool(comment(member) or not is_implied)


def report(item: ET.Element, name: str) -> None:
    log.warning("%s:%d: no comment documents %s", *place(item), name)


def share_comments(members: list[ET.Element]) -> None:
    """Moves each family's comment to its last member."""
    owner, names = None, set()
    for member in members:
        name = member.findtext("name").split("::")[-1].removeprefix("operator").strip()
        if comment(member):
            owner, names = member, {name, *re.findall(r"\w+|[^\w\s,.()]+", comment(member))}
        elif name in names or (not name[0].isalpha() and name.removesuffix("=") in names):
            for tag in DESCRIPTIONS:
                member.find(tag).extend(owner.find(tag))
                owner.find(tag).clear()
            owner = member
        else:
            report(member, member.findtext("name"))


def simplify(member: ET.Element) -> None:
    """Leaves out template heads, which docs/api.md explains once, and names from `detail`."""
    member.set("inline", "no")
    for parameters in member.findall("templateparamlist"):
        member.remove(parameters)
    for value in member.findall("initializer"):
        if member.get("kind") == "variable" and "detail::" in "".join(value.itertext()):
            member.remove(value)
    result = member.find("type")
    if re.search(r"detail::Tensor|requires", "".join(result.itertext())):
        result.clear()
        result.text = "auto"


def set_members(compound: ET.Element, members: list[ET.Element], kind: str) -> None:
    """Replaces Doxygen's sections with one, in the order of the source."""
    members = sorted(filter(is_shown, members), key=place)
    share_comments(members)
    for old in compound.findall("sectiondef") + compound.findall("innernamespace"):
        compound.remove(old)
    section = ET.SubElement(compound, "sectiondef", kind=kind)
    for member in members:
        simplify(member)
        section.append(member)


def pages(root: Path, topics: dict[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the text of each topic's page, and the first topic that declares each name."""
    headers = {header: name for name, topic in topics.items() for header in topic["cpp"].values()}
    for header in re.findall(r"<stridemesh/(\w+/.*)>", (root / "stridemesh.h").read_text()):
        if header not in headers:
            log.warning("stridemesh.h includes %s, which docs/site/topics.toml lacks", header)
    settings = (root / "docs/site/Doxyfile").read_text() + "INPUT = " + " ".join(headers)
    subprocess.run(["doxygen", "-"], input=settings, text=True, cwd=root, check=True)

    folder = root / ".doxygen/xml"
    trees = {
        path: ET.fromstring(re.sub(r"stridemesh::(derived_ops::)?", "", path.read_text()))
        for path in folder.glob("*.xml")
    }
    compounds = {c.get("id"): c for tree in trees.values() for c in tree.findall("compounddef")}
    free: dict[str, list[ET.Element]] = {header: [] for header in headers}
    declared: dict[str, set[str]] = {header: set() for header in headers}
    concepts = dict.fromkeys(headers, "")
    for compound in compounds.values():
        name = compound.findtext("compoundname")
        members = compound.findall("sectiondef/memberdef")
        if compound.get("kind") == "namespace":
            for member in members:
                declared[place(member)[0]].add(member.findtext("name"))
                if name in ("nn", "test"):
                    member.find("name").text = f"{name}::{member.findtext('name')}"
                free[place(member)[0]].append(member)
        elif compound.get("kind") == "concept":
            if not comment(compound):
                report(compound, name)
            text = compound.find("briefdescription").itertext()
            concepts[place(compound)[0]] += CONCEPT.format(name=name, text="".join(text).strip())
        elif compound.get("kind") in ("class", "struct") and compound.get("prot") == "public":
            if not comment(compound):
                report(compound, name)
            declared[place(compound)[0]].add(name)
            set_members(compound, members, "public-func")

    for entry in trees[folder / "index.xml"].findall("compound[@kind='file']"):
        file = compounds[entry.get("refid")]
        # Doxygen's name for a file lacks its folder, and several are called views.h.
        header = entry.find("name").text = place(file)[0]
        set_members(file, free[header], "func")
    for path, tree in trees.items():
        ET.ElementTree(tree).write(path, encoding="utf-8")

    bodies = dict.fromkeys(topics, "")
    for name, topic in topics.items():
        for heading, header in topic["cpp"].items():
            bodies[name] += SECTION.format(
                heading=heading, line="-" * len(heading), header=header, concepts=concepts[header]
            )
    return bodies, {name: headers[h] for h in reversed(headers) for name in declared[h]}


def put_parameters_first(_: Sphinx, domain: str, kind: str, content: desc_content) -> None:
    """Breathe would put them last, after the example."""
    if domain == "cpp" and kind == "function":
        for fields in [child for child in content[1:] if isinstance(child, nodes.field_list)]:
            content.remove(fields)
            content.insert(1, fields)
