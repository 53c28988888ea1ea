"""Reads a definition for anything that could have a side effect, or could act only on inputs that no trial has.

Everything here is a list of what is allowed, so code that is merely unusual is kept as well.
"""

import ast
import builtins
import collections
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fastseq.book.runner.fingerprints import MODULE_OF
from fastseq.book.runner.source import SHARED_ATTRIBUTES


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BUILTINS = _words("dict enumerate float int len list max min object print range reversed sum super tuple zip")
_METHODS = _words("__init__ forward backward update predict set_state reset_state get_negative_sample")
_OWN_ATTRIBUTES = SHARED_ATTRIBUTES | _words(
    """cache layers x y t out idx mask loss xs_shape embed softmax vocab_size word_p loss_layers embed_dot_layers
    in_layers attention_weight_layer weight_sum_layer dWx dWh db"""
)
# What may follow a dot, on a module, an array or a container. None of these reaches a file or a global setting, and
# none has a built-in threshold, as np.nan_to_num and np.float16 do.
_LIBRARY_ATTRIBUTES = _words(
    """T add all any append arange argmax array asarray astype at bincount broadcast_to c_ choice column_stack
    concatenate copy Counter divide dot dtype einsum empty empty_like exp expand_dims extend eye fill flatten flip
    float32 float64 full hstack identity insert int32 int64 items keys linalg log log1p log2 logaddexp lower matmul
    max maximum mean min minimum multiply ndim negative newaxis norm ones ones_like outer pop power rand randn
    random ravel repeat replace reshape shape size split sqrt square squeeze stack subtract sum swapaxes take tanh
    tensordot tile transpose values vstack where zeros zeros_like"""
)
_CONSTANTS = None, ..., 0, 0.5, 1, 2, 3, 4, "f", "float32", "i", "int32"
_UNUSUAL_STATEMENTS = (
    *(ast.Global, ast.Nonlocal, ast.Import, ast.ImportFrom, ast.Try, ast.TryStar, ast.With, ast.Raise, ast.Assert),
    *(ast.Match, ast.Delete, ast.AsyncFunctionDef, ast.ClassDef),
)


def _is_known_global(name: str, value: Any) -> bool:
    if name in _BUILTINS:
        return value is getattr(builtins, name)
    is_library = any(value is x for x in (np, math, collections))
    return is_library or name in MODULE_OF or (name == "GPU" and value is False)


def _copied_argument(method: ast.FunctionDef) -> str | None:
    """fastseq's layers read their inputs again in `backward`, so they cannot stand in for one that copies them."""
    for name in (argument.arg for argument in method.args.args):
        copies = f"{name}.copy(", f"np.copy({name})", f"np.array({name})", f"np.array({name},"
        if any(ast.unparse(node).startswith(copies) for node in ast.walk(method) if isinstance(node, ast.Call)):
            return name
    return None


def _objections(definition: ast.ClassDef | ast.FunctionDef, names: Mapping[str, Any]) -> Iterator[str]:
    for member in definition.body if isinstance(definition, ast.ClassDef) else []:
        if isinstance(member, ast.FunctionDef) and member.name not in _METHODS:
            yield f"an extra method, {member.name}"
        elif isinstance(member, ast.FunctionDef) and member.name == "forward" and (name := _copied_argument(member)):
            yield f"a copy of {name} in forward, which fastseq's does not make"
        elif not isinstance(member, ast.FunctionDef | ast.Pass):
            yield f"a class attribute, in line {member.lineno}"
    bases = [ast.unparse(base) for base in getattr(definition, "bases", [])]
    if set(bases) - {"object", "BaseModel"} or getattr(definition, "keywords", None):
        yield "another base class"
    for node in ast.walk(definition):
        if getattr(node, "decorator_list", None):
            yield "a decorator"
        elif isinstance(node, _UNUSUAL_STATEMENTS) and node is not definition:
            yield f"`{ast.unparse(node).split()[0].rstrip(':')}` in line {node.lineno}, which cannot be verified"
        elif isinstance(node, ast.Name) and node.id in names and not _is_known_global(node.id, names[node.id]):
            yield f"{node.id} in line {node.lineno}, which cannot be verified"
        elif isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", None)
            if not isinstance(node.ctx, ast.Load) and (owner in names or node.attr not in _OWN_ATTRIBUTES):
                yield f"an extra attribute, {node.attr}"
            elif node.attr not in _METHODS | _OWN_ATTRIBUTES | _LIBRARY_ATTRIBUTES:
                yield f"{ast.unparse(node)} in line {node.lineno}, which cannot be verified"


def unsafe_to_run(definition: ast.ClassDef | ast.FunctionDef, names: Mapping[str, Any]) -> str | None:
    """Returns the first thing in the definition that goes beyond arithmetic on its arguments and on its own state."""
    return next(_objections(definition, names), None)


def unknown_constant(node: ast.AST, allowed: Collection[object], is_bound: bool = False) -> str | None:
    """Finds a constant that could be a threshold or a limit, such as the 1e6 in `np.minimum(x, 1e6)`.

    The book's own constants are `allowed`, though not as the bound of a slice or a comparison.
    """
    if isinstance(node, ast.arguments) or (isinstance(node, ast.Call) and getattr(node.func, "id", "") == "print"):
        return None  # defaults and printed text are compared directly
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "einsum":
        node = ast.Tuple([*node.args[1:], *(x.value for x in node.keywords)])
    is_unknown = isinstance(node, ast.Constant) and node.value not in (*_CONSTANTS, *([] if is_bound else allowed))
    is_computed = isinstance(node, ast.BinOp) and not any(isinstance(x, ast.Name) for x in ast.walk(node))
    if isinstance(node, ast.expr) and (is_unknown or is_computed):
        return f"{ast.unparse(node)} in line {node.lineno}, which the book does not have"
    has_bounds = isinstance(node, ast.Slice | ast.Compare)
    return next(
        filter(None, (unknown_constant(child, allowed, has_bounds) for child in ast.iter_child_nodes(node))), None
    )
