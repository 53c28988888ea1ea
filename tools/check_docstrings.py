"""Lists the public names whose docstrings are missing, or disagree with their signatures. `make docs` runs it."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

from numpydoc.docscrape import NumpyDocString

import fastseq
from fastseq.layers.helpers import derived

REFERENCE = Path(__file__).parents[1] / "docs" / "reference.rst"
HIDDEN = ":meta private:"  # a member with this line in its docstring is internal, and is left out of the reference


def _function_of(member: object) -> object:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    if isinstance(member, derived):
        return member._compute
    return getattr(member, "__func__", member)


def _members(cls: type) -> Iterator[tuple[str, object, str]]:
    """Yields each public method and property, from the class that defines it. A docstring may be inherited."""
    for name in dir(cls):
        owners = [base for base in cls.__mro__ if name in vars(base)]
        if name.startswith("_") or not owners or not owners[0].__module__.startswith("fastseq"):
            continue
        function = _function_of(vars(owners[0])[name])
        if inspect.isfunction(function):
            docstring = next(filter(None, (inspect.getdoc(_function_of(vars(x)[name])) for x in owners)), "")
            yield f"{owners[0].__name__}.{name}", inspect.unwrap(function), docstring


def documented() -> dict[str, tuple[object, str]]:
    """Returns everything that the reference shows, by name, with its docstring."""
    found: dict[str, tuple[object, str]] = {}
    for name in set(fastseq.__all__) - {"__version__"}:
        public = getattr(fastseq, name)
        found[name] = public, inspect.cleandoc(public.__doc__ or "")
        if inspect.ismodule(public):
            functions = {
                f"{name}.{x}": getattr(public, x)
                for x in re.findall(rf"^   {name}\.(\w+)$", REFERENCE.read_text(), re.M)
            }
            found |= {x: (function, inspect.getdoc(function) or "") for x, function in functions.items()}
        elif inspect.isclass(public):
            found |= {x: (member, docstring) for x, member, docstring in _members(public) if HIDDEN not in docstring}
    return found


def signature_of(public: Callable[..., object]) -> inspect.Signature:
    """A layer's is that of its `__init__`, not of `Layer.__new__`. One that defines none takes no arguments."""
    if not (inspect.isclass(public) and issubclass(public, fastseq.Layer)):
        return inspect.signature(public)
    if public is not fastseq.Layer and public.__init__ is fastseq.Layer.__init__:
        return inspect.Signature()
    return inspect.signature(partial(public.__init__, None))


def faults(name: str, public: object, docstring: str) -> Iterator[str]:
    if not docstring or docstring.startswith(f"{name}("):  # a dataclass without a docstring gets its signature as one
        yield "it has no docstring"
        return
    sections = NumpyDocString(docstring)
    if len(sections["Summary"]) != 1 or not sections["Summary"][0].endswith("."):
        yield "its docstring must begin with one line that ends in a full stop"
    if not callable(public) or (inspect.isclass(public) and issubclass(public, BaseException)):
        return
    entries = sections["Parameters"] + sections["Other Parameters"]
    described = {x.strip().lstrip("\\*") for entry in entries for x in (entry.name or entry.type).split(",")}
    parameters = signature_of(public).parameters
    taken = {x for x in parameters if x not in ("self", "cls") and not x.startswith("_")}
    is_short_method = inspect.isfunction(public) and "." in public.__qualname__ and not described
    if not is_short_method and (missing := taken - described):
        yield f"its Parameters lack {', '.join(sorted(missing))}"
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if not takes_any and (extra := described - taken):
        yield f"its Parameters have {', '.join(sorted(extra))}, which it does not take"


if __name__ == "__main__":
    lines = [f"{name}: {fault}" for name, found in documented().items() for fault in faults(name, *found)]
    sys.exit("\n".join(sorted(lines)) or 0)
