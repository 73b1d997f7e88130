"""Sphinx's settings. docs/build.sh runs it on a copy of the checkout, which this adds pages to."""

import re
import sys
from pathlib import Path

import tomllib
from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).parent))
import cpp_reference
import python_reference

ROOT = Path(__file__).parents[2]
TOPICS = tomllib.loads((ROOT / "docs/site/topics.toml").read_text())

project = html_title = "stridemesh"
extensions = ["myst_parser", "breathe", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "cpp/*", "python-api/*"]
myst_heading_anchors = 4
smartquotes_action = "D"
default_role = "code"
highlight_language = "none"

html_theme = "furo"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_show_copyright = html_copy_source = False
maximum_signature_line_length = 120
toc_object_entries_show_parents = "hide"

breathe_projects = {project: ROOT / ".doxygen/xml"}
breathe_default_project = project
breathe_domain_by_extension = {"h": "cpp"}
breathe_show_include = False
# Sphinx cannot parse a designated initializer, but shows it all the same.
suppress_warnings = ["source_code_parser.cpp"]

add_module_names = False
autodoc_mock_imports = python_reference.MOCKED
autodoc_preserve_defaults = True


def write_pages(folder: str, language: str, bodies: dict[str, str]) -> list[str]:
    """Returns their entries in the navigation, which need not repeat the language."""
    (ROOT / folder).mkdir(exist_ok=True)
    entries = []
    for name, body in bodies.items():
        topic = TOPICS.get(name) or python_reference.OWN_TOPICS[name]
        title = f"{language}: {topic['title']}"
        links = ", ".join(f":doc:`/docs/{page}`" for page in topic["manual"])
        head = f"{title}\n{'=' * len(title)}\n\n.. highlight:: {language.lower()}\n\n"
        (ROOT / folder / f"{name}.rst").write_text(f"{head}In the manual: {links}.\n\n{body}")
        entries.append(f"{topic['title']} </{folder}/{name}>")
    return entries


def append_navigation(page: str, entries: list[str], caption: str = "") -> None:
    options = f":caption: {caption}" if caption else ""
    lines = ["\n```{toctree}", ":hidden:", options, *entries, "```\n"]
    with (ROOT / page).open("a") as file:
        file.write("\n".join(lines))


def add_pages(_: Sphinx) -> None:
    cpp_pages, topic_of = cpp_reference.pages(ROOT, TOPICS)
    python_pages = python_reference.pages(TOPICS, topic_of)
    append_navigation("docs/api.md", write_pages("cpp", "C++", cpp_pages))
    append_navigation("docs/python.md", write_pages("python-api", "Python", python_pages))

    # The README ends with a table of the pages, which gives their order.
    readme = (ROOT / "README.md").read_text()
    references = ["docs/api", "docs/python"]
    manual = {f"docs/{page.stem}" for page in ROOT.glob("docs/*.md")} - set(references)
    append_navigation("README.md", references, "Reference")
    append_navigation("README.md", sorted(manual, key=lambda p: readme.rfind(f"{p}.md")), "Manual")
    append_navigation("README.md", sorted(page.stem for page in ROOT.glob("C*.md")), "Project")


def adapt_markdown(app: Sphinx, doctree: nodes.document) -> None:
    """A site cannot link to a folder, and need not carry the snippets' hidden test code."""
    here = (ROOT / app.env.docname).parent
    for link in list(doctree.findall(pending_xref)):
        if link["reftype"] == "myst" and (here / link["reftarget"]).is_dir():
            link.replace_self(link.children)
    for html in list(doctree.findall(nodes.raw)):
        if re.match(r"\s*<!--", html.astext()):
            html.parent.remove(html)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", add_pages)
    app.connect("doctree-read", adapt_markdown)
    app.connect("object-description-transform", cpp_reference.put_parameters_first)
    app.connect("object-description-transform", python_reference.tidy_types)
    app.connect("autodoc-process-docstring", python_reference.tidy_docstring)
    app.connect("autodoc-process-signature", python_reference.tidy_signature)
