"""Imports run one way, and the public names are the documented ones."""

import ast
import re
from pathlib import Path

import pytest

import fastseq
from tests.helpers import ROOT, run_python

# A part may import only from the rows below its own.
ORDER = [
    "__init__ __main__",
    "cli",
    "serving",
    "tasks plots",
    "book",
    "training",
    "data datasets config",
    "tokenizer",
    "models",
    "generation",
    "io",
    "weights",
    "layers",
    "optim",
    "checks",
    "backends",
    "environment extras files notices version",
    "interrupts",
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
            if part not in RANKS or part == "__init__":
                assert own in ("models", "book"), f"{path} imports a public name, and not from its module"
                continue
            if (own, part, inner) == ("tokenizer", "data", "lines"):  # which imports nothing from the tokenizer
                continue
            assert part == own or RANKS[part] > RANKS[own], f"{path} imports {part}"
            if own in ("layers", "optim", "generation"):
                assert inner not in ("cpu", "cuda"), f"{path} names a device"


def private_doors(source, also_allowed=()):
    """What code uses of fastseq beyond the exported names, and of any object's private members but its own."""
    doors = []
    nodes = list(ast.walk(ast.parse(source)))
    in_templates = [part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values]
    for node in nodes:
        if isinstance(node, ast.Import):
            doors += [name.name for name in node.names if name.name.startswith("fastseq.")]
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "fastseq":
            public = fastseq.__all__ if node.module == "fastseq" else []
            allowed = node.module.startswith(also_allowed)
            doors += [x.name for x in node.names if x.name not in public and (x.name[0] == "_" or not allowed)]
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            exported = {"fastseq": fastseq.__all__, "checks": fastseq.checks.__all__}.get(owner, [node.attr])
            if node.attr not in exported or (is_private(node.attr) and owner not in ("self", "cls", "super()")):
                doors.append(f"{owner}.{node.attr}")
        elif (
            isinstance(node, ast.Constant) and is_private(str(node.value)) and node not in in_templates
        ):  # as for getattr
            doors.append(node.value)
    return doors


def is_private(name):
    return bool(re.fullmatch(r"_[a-zA-Z]\w*", name)) and name not in ("_replace", "_asdict")  # which named tuples offer


FAMILY_FILES = [
    path for path in PACKAGE.glob("models/**/*.py") if path.parent.name != "bases" and path.stem != "registry"
]


@pytest.mark.parametrize("path", sorted(FAMILY_FILES), ids=lambda path: path.stem)
def test_a_family_needs_no_other_family_and_no_private_member(path):
    own = f"fastseq.models.{path.parent.name}"
    allowed = own, "fastseq.models.bases", "fastseq.layers", "fastseq.backends.contract", "fastseq.backends.devices"
    assert private_doors(path.read_text("utf-8"), (*allowed, "fastseq.extras")) == []


def test_inference_does_not_import_training():
    code = "import sys, fastseq; fastseq.from_pretrained, fastseq.sample, fastseq.Tokenizer; print(*sys.modules)"
    assert "fastseq.training" not in run_python(code).stdout.split()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_so_are_the_examples_and_they_are_short(path):
    source = path.read_text("utf-8")
    assert private_doors(source) == [] and source.count("\n") < (150 if path.stem == "speech_synthesis" else 80)


@pytest.mark.parametrize(
    "line",
    [
        "from fastseq.backends import backend_for",
        "from fastseq import backends",
        "import fastseq.layers.base",
        "fastseq.layers",
        "checks.target('x', x)",
        "self.stack._weights()",
        "getattr(layer, '_saved')",
    ],
)
def test_a_private_door_is_noticed(line):
    assert private_doors(line)


def test_importing_leaves_out_what_layers_do_not_need():
    code = "import sys, numpy; before = set(sys.modules); from fastseq import Affine; print(*set(sys.modules) - before)"
    loaded = set(run_python(code).stdout.split())
    assert "fastseq.backends" in loaded
    assert not loaded & {
        "fastseq.models",
        "fastseq.training",
        "logging",
        "numpy.random",
        "safetensors",
        "tomllib",
        "tqdm",
    }


def test_every_public_name_can_be_found():
    assert all(hasattr(fastseq, name) and name in dir(fastseq) for name in fastseq.__all__)
    assert not hasattr(fastseq, "absent")
