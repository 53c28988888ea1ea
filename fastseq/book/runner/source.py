"""Finds what a user's file defines under the book's names, and how its code depends on the book's definitions."""

import ast
import pickle
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeGuard

from fastseq.book.runner.fingerprints import MODULE_OF, edition_of, fingerprint

# These attributes, and a model's `layers`, mean the same in fastseq's classes as in the book's.
SHARED_ATTRIBUTES = frozenset(
    """params grads W h c dh stateful train_flg dropout_ratio ignore_label forward_lstm backward_lstm
    attention_weight attention_weights sampler sample_size ns_loss in_layer word_vecs loss_layer lstm_layer
    lstm_layers drop_layers lr momentum decay_rate beta1 beta2 iter m v model optimizer loss_list ppl_list
    eval_interval current_epoch time_idx""".split()  # noqa: SIM905 (a list of them would run for a page)
)
PATCHERS = "setattr", "delattr", "patch", "object", "multiple"  # the last two belong to `mock.patch`
MIN_DISTINCTIVE_LENGTH = 4  # a shorter attribute name, such as x, could belong to any object


def parse(source: bytes, filename: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # the compiler reports these warnings, once
        return ast.parse(source, filename)


def compile_quietly(tree: ast.Module, filename: str) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        return compile(tree, filename, "exec", dont_inherit=True)


class SourceDefinition(NamedTuple):
    """A top-level class or function with one of the book's names."""

    name: str
    edition: str | None  # None if it is edited
    lines: range
    uses: frozenset[str]  # the global names that it uses
    inner_attributes: frozenset[str]  # attributes that it sets on self and its replacement does not share
    attributes: frozenset[str]  # all that it sets on self
    node: ast.ClassDef | ast.FunctionDef  # if it is edited, without annotations and docstrings

    def made(self, value: Any, filename: str) -> bool:
        """Whether these lines defined the value, and nothing has wrapped it or replaced a method since."""
        methods = [x for x in vars(value).values() if callable(x)] if isinstance(value, type) else [value]
        return bool(methods) and all(
            isinstance(x, FunctionType)
            and x.__code__.co_filename == filename
            and x.__code__.co_firstlineno in self.lines
            for x in methods
        )


def _is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def _attributes(tree: ast.AST) -> list[ast.Attribute]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def _global_names(definition: ast.AST) -> frozenset[str]:
    nodes = list(ast.walk(definition))
    local = {x.id for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)}
    local |= {x.arg for x in nodes if isinstance(x, ast.arg)} | {x.name for x in nodes if isinstance(x, ast.alias)}
    return frozenset(x.id for x in nodes if isinstance(x, ast.Name)) - local


def copied(definition: ast.ClassDef | ast.FunctionDef) -> ast.ClassDef | ast.FunctionDef:
    return pickle.loads(pickle.dumps(definition))  # several times as fast as deepcopy


def _bare(definition: ast.ClassDef | ast.FunctionDef) -> ast.ClassDef | ast.FunctionDef:
    """Returns a copy without annotations and docstrings, which do not change what it computes."""

    class Stripper(ast.NodeTransformer):
        def visit_arg(self, node: ast.arg) -> ast.arg:
            node.annotation = None
            return node

        def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
            node.returns = None
            return self.generic_visit(node)

        def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
            return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)

        def visit_Expr(self, node: ast.Expr) -> ast.stmt:
            return ast.copy_location(ast.Pass(), node) if isinstance(node.value, ast.Constant) else node

    return Stripper().visit(copied(definition))


def is_book_definition(node: ast.AST) -> TypeGuard[ast.ClassDef | ast.FunctionDef]:
    return isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name in MODULE_OF


def describe(node: ast.ClassDef | ast.FunctionDef) -> SourceDefinition:
    stored = frozenset(x.attr for x in _attributes(node) if _is_self(x.value) and isinstance(x.ctx, ast.Store))
    inner = stored - SHARED_ATTRIBUTES - ({"layers"} if "loss_layer" in stored else set())
    lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
    edition = edition_of(node.name, fingerprint(node))
    bare = node if edition else _bare(node)
    return SourceDefinition(node.name, edition, lines, _global_names(bare), inner, stored, bare)


def definitions(tree: ast.Module) -> list[SourceDefinition]:
    latest = {x.name: x for x in tree.body if is_book_definition(x)}
    return [describe(node) for node in latest.values()]


class Dependency(NamedTuple):
    """A place in the user's code that needs the book's own version of a definition."""

    name: str | None  # None means any definition that has those attributes
    line: int
    attributes: frozenset[str] | None  # the attributes that it accesses; None if it changes the definition itself


def dependencies(tree: ast.Module) -> Iterator[Dependency]:
    aliases = {x.asname: x.name for x in ast.walk(tree) if isinstance(x, ast.alias) and x.asname}

    def book_names(*nodes: ast.AST) -> list[str]:
        """Resolves `LSTM`, `time_layers.LSTM` or an alias to the book's name. Instances are never capitalised."""
        words = [aliases.get(x.id, x.id) if isinstance(x, ast.Name) else getattr(x, "attr", "") for x in nodes]
        return [word for word in words if word in MODULE_OF and word[0].isupper()]

    ancestors: dict[str, list[str]] = {}  # the book's classes from which each of the user's classes inherits
    for top in tree.body:
        if is_book_definition(top) and edition_of(top.name, fingerprint(top)):
            continue
        for node in ast.walk(top):
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                yield from (Dependency(name, node.lineno, None) for name in book_names(node.value))
                if not _is_self(node.value) and node.attr in MODULE_OF:
                    yield Dependency(node.attr, node.lineno, None)
                elif not _is_self(node.value) and len(node.attr) >= MIN_DISTINCTIVE_LENGTH:
                    yield Dependency(None, node.lineno, frozenset([node.attr]))
            elif isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", "")) in PATCHERS:
                spelled = ".".join(str(x.value) for x in node.args[:2] if isinstance(x, ast.Constant)).split(".")
                names = [*book_names(*node.args[:1]), *(word for word in spelled if word in MODULE_OF)]
                yield from (Dependency(name, node.lineno, None) for name in names)
            elif isinstance(node, ast.ClassDef):
                touched = frozenset(x.attr for x in _attributes(node) if _is_self(x.value))
                inherited = [name for base in node.bases for name in ancestors.get(getattr(base, "id", ""), [])]
                ancestors[node.name] = book_names(*node.bases) + inherited
                yield from (Dependency(name, node.lineno, touched) for name in ancestors[node.name])
        # This finds code that reads another layer's cache, such as an edited TimeLSTM that inspects its steps.
        if cache_reads := [x for x in _attributes(top) if x.attr == "cache" and not _is_self(x.value)]:
            yield from (
                Dependency(name, cache_reads[0].lineno, frozenset(["cache"])) for name in book_names(*ast.walk(top))
            )


def mentions(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Yields, with its line, each attribute read from outside as ".name", and each keyword passed as "name=".

    A call with `**` could pass any keyword, and yields "**".
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not _is_self(node.value):
            yield f".{node.attr}", node.lineno
        elif isinstance(node, ast.keyword):
            yield f"{node.arg}=" if node.arg else "**", node.lineno
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            yield from ((f".{x.value!s}", node.lineno) for x in node.args[1:2] if isinstance(x, ast.Constant))


def rebound(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Yields, with its line, each global that may change other than by one top-level definition or import."""

    def bindings(node: ast.AST) -> Iterator[tuple[str, int]]:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.alias):
            yield getattr(node, "asname", None) or node.name, node.lineno
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id, node.lineno
        else:
            for child in ast.iter_child_nodes(node):
                yield from bindings(child)

    defined = set()
    for top in tree.body:
        if is_book_definition(top) and top.name not in defined:
            defined.add(top.name)
        elif not isinstance(top, ast.Import | ast.ImportFrom):
            yield from bindings(top)
    yield from ((name, x.lineno) for x in ast.walk(tree) if isinstance(x, ast.Global) for name in x.names)
