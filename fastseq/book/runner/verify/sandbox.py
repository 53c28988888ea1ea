"""Runs a private copy of a user's definition, and records which ways its branches went."""

import ast
import builtins
import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastseq.book.runner.source import compile_quietly, copied

_MOST_BRANCHES = 200_000  # this stops a loop that would never end


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hides what runs inside from the user's program: its random numbers, its warnings and its profile."""
    random_state, profiler = np.random.get_state(legacy=False), sys.getprofile()
    pauses = callable(profiler)  # cProfile's hook cannot be put back, so it is left running
    if pauses:
        sys.setprofile(None)
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    finally:
        np.random.set_state(random_state)
        if pauses:
            sys.setprofile(profiler)


class WithoutGpu(ast.NodeTransformer):
    """Removes the branches for `config.GPU`, which must be false."""

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        taken = {"GPU": node.orelse, "not GPU": node.body}.get(ast.unparse(node.test), node)
        return taken or ast.copy_location(ast.Pass(), node)


class _NumPy:
    """NumPy, except that `empty` never holds zeros by luck."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def empty(*args: Any, **kwargs: Any) -> Any:
        return np.zeros(*args, **kwargs) + np.int8(77)

    @staticmethod
    def empty_like(*args: Any, **kwargs: Any) -> Any:
        return np.zeros_like(*args, **kwargs) + np.int8(77)


class Sandbox(ast.NodeTransformer):
    """Rewrites each condition `c` of a definition as `__branch__(number, c)`, and so learns what the trials missed."""

    def __init__(self, definition: ast.ClassDef | ast.FunctionDef, names: Mapping[str, Any]) -> None:
        self._name = definition.name
        self._names = {name: _NumPy() if value is np else value for name, value in names.items()}
        self._missing: list[tuple[str, set[bool]]] = []  # each condition, and the outcomes that it has not yet had
        self._branches = 0
        tree = ast.Module([self.visit(copied(definition))], [])
        self._code = compile_quietly(ast.fix_missing_locations(tree), "<verify>")

    def define(self) -> Any:
        self._branches = 0
        names = {**self._names, "__branch__": self._record, "__name__": __name__}
        names["__builtins__"] = {"__build_class__": builtins.__build_class__, "__import__": builtins.__import__}
        exec(self._code, names)
        return names[self._name]

    def untested(self) -> str | None:
        return next((f"{what}, which no check covers" for what, outcomes in self._missing if outcomes), None)

    def _record(self, number: int, value: Any) -> Any:
        self._branches += 1
        if self._branches > _MOST_BRANCHES:
            raise RuntimeError("a loop does not end")
        self._missing[number][1].discard(bool(value))
        return value

    def _watched(self, value: ast.expr, what: str, outcomes: set[bool]) -> ast.expr:
        self._missing.append((what, outcomes))
        return ast.Call(ast.Name("__branch__", ast.Load()), [ast.Constant(len(self._missing) - 1), value], [])

    def _condition(self, test: ast.expr) -> ast.expr:
        if isinstance(test, ast.BoolOp):
            return ast.BoolOp(test.op, [self._condition(x) for x in test.values])
        # `while True` is never false. Nor is the book's last `elif corpus.ndim == 2`, on the arrays that it supports.
        text = ast.unparse(test)
        only_true = re.fullmatch(r"True|\w+\.ndim == \d", text)
        what = f"a case of `{text}` in line {test.lineno}"
        return self._watched(self.visit(test), what, {True} if only_true else {True, False})

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> Any:
        test, node.test = node.test, ast.Constant(True)
        watched = self._condition(test)
        self.generic_visit(node)
        node.test = watched
        return node

    visit_IfExp = visit_While = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return ast.BoolOp(node.op, [*map(self._condition, node.values[:-1]), self.visit(node.values[-1])])

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        node.iter, node.ifs = self.visit(node.iter), [self._condition(x) for x in node.ifs]
        return node

    def visit_For(self, node: ast.For) -> ast.For:
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(self._watched(ast.Constant(True), f"the loop in line {node.lineno}", {True})))
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        """Requires that the function is called, and that each optional argument is given some other value."""
        entry = [self._watched(ast.Constant(True), f"its {node.name}", {True})]
        for argument, default in zip(node.args.args[::-1], node.args.defaults[::-1], strict=False):
            changed = ast.Compare(ast.Name(argument.arg, ast.Load()), [ast.IsNot()], [default])
            if getattr(default, "value", 0) is not None:
                changed.ops = [ast.NotEq()]
            entry.append(self._watched(changed, f"the argument {argument.arg}", {True}))
        for argument in node.args.kwonlyargs:
            self._missing.append((f"the argument {argument.arg}", {True}))
        self.generic_visit(node)
        node.body[:0] = map(ast.Expr, entry)
        return node
