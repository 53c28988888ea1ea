"""Sphinx's settings. The site's source folder is the repository's root, so that the same links work on GitHub."""

from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.inspect import stringify_signature

import fastseq
from tools.check_docstrings import signature_of

project = "fastseq"
release = fastseq.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
extensions += ["sphinx_argparse_cli", "sphinx_copybutton"]
root_doc = "README"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build", "docs/_templates"]
templates_path = [str(Path(__file__).parent / "_templates")]
default_role = "literal"
nitpicky = True
myst_heading_anchors = 3

autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # the docstrings give shapes, which say more
autodoc_preserve_defaults = True
add_module_names = False
toc_object_entries_show_parents = "hide"
# Some file systems could not tell these pages from those of the layers Sigmoid, Softmax and ReLU.
autosummary_filename_map = {f"fastseq.{name}": f"fastseq.{name}_function" for name in ("sigmoid", "softmax", "relu")}
numpydoc_show_class_members = False

html_theme = "furo"
html_title = "fastseq"
html_show_copyright = False
html_copy_source = False
html_show_search_summary = False  # browsers do not let a page that was opened from a file fetch the excerpts
copybutton_exclude = ".linenos, .gp, .go"

AMBIGUOUS = {"normalize", "checks", "datasets"}  # public names that are also common parameters or words


def add_sidebar(app: Sphinx, page: str, source: list[str]) -> None:
    """GitHub would show the table of contents as code, so it is appended to the README only here."""
    if page == root_doc:
        source[0] += (Path(__file__).parent / "_templates" / "sidebar.md").read_text(encoding="utf-8")


def link_public_names(app: Sphinx, page: nodes.document) -> None:
    """Makes each public name in backticks a link to its entry in the reference."""
    for code in list(page.findall(nodes.literal)):
        name = code.astext().removeprefix("fastseq.").removesuffix("()")
        is_public = name.partition(".")[0] in fastseq.__all__ and name not in AMBIGUOUS
        is_linked = isinstance(code.parent, nodes.reference | nodes.title | addnodes.pending_xref)
        if is_public and not is_linked:
            link = addnodes.pending_xref("", refdomain="py", reftype="obj", reftarget=f"fastseq.{name}", automatic=True)
            code.replace_self(link)
            link += code


def keep_as_code(app: Sphinx, env: object, link: addnodes.pending_xref, code: nodes.Element) -> nodes.Element | None:
    """An attribute, such as `Bert.labels`, has no entry of its own to link to."""
    return code if link.get("automatic") else None


def skip_tuple_fields(app: Sphinx, kind: str, name: str, member: object, skip: bool, options: object) -> bool | None:
    return True if str(member.__doc__).startswith("Alias for field number") else None


def layer_signature(app: Sphinx, kind: str, name: str, member: type, *others: object) -> tuple[str, None] | None:
    """Sphinx would show the signature of `Layer.__new__`, which takes any arguments."""
    if kind == "class" and issubclass(member, fastseq.Layer):
        return stringify_signature(signature_of(member), show_annotation=False), None
    return None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-signature", layer_signature)
    app.connect("source-read", add_sidebar)
    app.connect("doctree-read", link_public_names)
    app.connect("missing-reference", keep_as_code)
    app.connect("autodoc-skip-member", skip_tuple_fields)
