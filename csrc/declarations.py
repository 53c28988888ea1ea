"""It accepts only the forms that the header uses: enums, flat structs and prototypes."""

import re
from collections.abc import Iterator
from pathlib import Path

PREAMBLE = """# Generated from fastseq.h by csrc/declarations.py.
from libc.stdint cimport *

cdef extern from "fastseq.h" nogil:
"""
INDENT = "    "


def statements(header: str) -> list[str]:
    """Returns each top-level statement on one line, without comments or directives, in Cython's spelling."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    code = re.sub(r"^#.*", "", code, flags=re.MULTILINE)
    code = re.sub(r"\bbool\b", "bint", code).replace("(void)", "()")
    return [" ".join(found.split()) for found in re.findall(r"((?:[^;{]|\{[^}]*\})+);", code)]


def fields(body: str) -> Iterator[str]:
    """Yields one declaration for each name, since Cython warns about `float *a, *b`."""
    for declaration in body.split(";")[:-1]:
        first, *others = declaration.split(",")
        kind, name = first.strip().rsplit(" ", 1)
        for declarator in name, *others:
            yield f"{kind} {declarator.strip()}"


def translated(statement: str) -> list[str]:
    if struct := re.fullmatch(r"typedef struct \{(.*)\} (\w+)", statement):
        return [f"ctypedef struct {struct[2]}:", *(INDENT + field for field in fields(struct[1]))]
    if enum := re.fullmatch(r"(?:typedef )?enum \{(.*)\} ?(\w*)", statement):
        names = [member.partition("=")[0].strip() for member in enum[1].split(",")]
        return [f"ctypedef enum {enum[2]}:" if enum[2] else "enum:", *(INDENT + name for name in names if name)]
    if re.fullmatch(r"[\w *]+\([^()]*\)", statement):
        return [statement]
    raise ValueError(f"fastseq.h has a statement that csrc/declarations.py cannot restate: {statement}")


def write_pxd(header: Path, pxd: Path) -> None:
    """A file that is up to date is left alone, or Cython would compile the binding again."""
    lines = [line for statement in statements(header.read_text("utf-8")) for line in translated(statement)]
    text = PREAMBLE + "".join(f"{INDENT}{line}\n" for line in lines)
    if not pxd.exists() or pxd.read_text("utf-8") != text:
        pxd.parent.mkdir(parents=True, exist_ok=True)
        pxd.write_text(text, "utf-8")
