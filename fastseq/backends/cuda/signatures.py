"""Reads the kernels' source, and the parameters that each one declares."""

import re
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).with_name("kernels")
OPTIONS = ("--std=c++17",)
PARAMETER_LISTS = "BLOCK", "STEP", "SHAPE"  # macros that stand for several ordinary parameters


@cache
def source() -> str:
    paths = FOLDER / "common.cuh", *sorted(FOLDER.glob("*.cu"))
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def _split(parameters: str, text: str) -> list[tuple[str, str]]:
    found = []
    for parameter in map(str.strip, parameters.split(",")):
        if parameter in PARAMETER_LISTS:
            found += _split(re.findall(rf"#define {parameter} (.*)", text)[0], text)
        else:  # "const float *x", "i64 n", "HEADS(x)" or "DROPOUT"
            kind, *name = re.findall(r"\w+", parameter.removeprefix("const "))
            found.append((kind + "*" * ("*" in parameter), "".join(name)))
    return found


def signatures(text: str) -> dict[str, list[tuple[str, str]]]:
    """Returns, for each kernel, the kind and the name of each parameter."""
    text = text.replace("\\\n", " ")
    return {name: _split(found, text) for name, found in re.findall(r"^KERNEL (\w+)\(([^{]*)\) \{", text, re.MULTILINE)}
