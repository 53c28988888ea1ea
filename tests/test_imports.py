"""Imports run one way, and the public names are the documented ones."""

import ast
import re
from pathlib import Path

import fastseq
from tests.helpers import ROOT, run_python

# A part may import only from the rows below its own.
ORDER = [
    "__init__ __main__",
    "deferred",
    "cli",
    "book tasks plots",
    "training",
    "models data",
    "decoding weights",
    "layers datasets config",
    "optim",
    "checks",
    "backends",
    "extras files version",
]
RANKS = {part: rank for rank, row in enumerate(ORDER) for part in row.split()}
PACKAGE = Path(fastseq.__path__[0])


def imported(path):
    """The dotted names that a file imports from fastseq, inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            names = [".".join(filter(None, [getattr(node, "module", None), x.name])) for x in node.names]
            yield from (f"{name}.__init__".split(".")[1:] for name in names if name.partition(".")[0] == "fastseq")


def test_imports_run_one_way():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for part, inner, *_ in ([*name, ""] for name in imported(path)):
            if part == "__init__" and path.parent.name == "runner":
                continue  # it hands out the public names, and is loaded after them
            assert part == own or RANKS[part] > RANKS[own], f"{path} imports {part}"
            if own in ("layers", "optim", "models", "decoding"):
                assert inner not in ("cpu", "cuda"), f"{path} names a device"


def test_every_public_name_is_in_the_docs():
    code = " ".join(re.findall("`+[^`]+`+", " ".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))))
    assert set(fastseq.__all__) - set(re.findall(r"\w+", code)) == {"__version__"}


def test_importing_leaves_out_what_layers_do_not_need():
    code = "import sys, numpy; before = set(sys.modules); import fastseq; print(*set(sys.modules) - before)"
    loaded = set(run_python(code).stdout.split())
    assert "fastseq.layers" in loaded
    assert not loaded & {"fastseq.deferred", "numpy.random", "safetensors", "tomllib", "tqdm"}


def test_every_public_name_can_be_found():
    assert all(hasattr(fastseq, name) and name in dir(fastseq) for name in fastseq.__all__)
    assert not hasattr(fastseq, "absent")
