"""How a backend is put together: what it leaves to the reference, and what imports what."""

import ast
import graphlib
import importlib
from pathlib import Path

import pytest

from fastseq import backends
from fastseq.backends import cpu, reference
from fastseq.backends.assembly import all_ops
from fastseq.backends.contract import LEFT_TO_REFERENCE, OPS
from tests.backends.op_cases import FUNCTIONS


def left_to_reference(backend):
    ops = {name for name in OPS if getattr(backend, name) is getattr(reference, name)}
    return ops | set(FUNCTIONS) - set(backend.elementwise.FUNCTIONS)


def test_the_cpu_falls_back_only_where_the_contract_says_so():
    assert left_to_reference(cpu) == LEFT_TO_REFERENCE["cpu"]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes a package of the given modules -> its name"""

    def write(**modules):
        (folder := tmp_path / tmp_path.name).mkdir()
        for name, code in {"__init__": "", **modules}.items():
            (folder / f"{name}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        return folder.name

    return write


def test_a_missing_op_is_the_references_own_function(package):
    name = package(mine="from fastseq.backends.cpu import softmax\ndef sigmoid(x): ...")
    ops = all_ops(name, fallback=reference)
    assert ops.pop("sigmoid") is importlib.import_module(f"{name}.mine").sigmoid
    assert ops == {op: getattr(reference, op) for op in OPS if op != "sigmoid"}


def test_an_op_may_not_be_defined_twice(package):
    with pytest.raises(ImportError, match=r"sigmoid is defined in both .*one and .*two"):
        all_ops(package(one="def sigmoid(x): ...", two="def sigmoid(x): ..."), fallback=reference)


def import_graph():
    """Each module's imports among the backends: at the top, inside functions, by string, and by `assembly`."""
    root = Path(backends.__path__[0])
    names = {
        path: ".".join(path.relative_to(root.parents[1]).with_suffix("").parts)
        for path in root.rglob("*.py*")
        if path.suffix != ".pyc"
    }
    paths = {name.removesuffix(".__init__"): path for path, name in names.items()}
    graph = {}
    for module, path in paths.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):  # a submodule if there is one, or else a name in the module
                found |= {name if (name := f"{node.module}.{x.name}") in paths else node.module for x in node.names}
            elif isinstance(node, ast.Constant):
                found.add(node.value)
        if path.name == "__init__.py" and path.parent != root:
            found |= {name for name in paths if name.startswith(f"{module}.")}
        graph[module] = found & paths.keys()
    return graph


def test_no_imports_among_the_backends_form_a_circle():
    graph = import_graph()
    assert "fastseq.backends.cuda" in graph["fastseq.backends"]  # by string
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError, which names the circle
    assert order.index("fastseq.backends.devices") < order.index("fastseq.backends.reference")
