"""The Arm tile keeps its sums in registers. It is read from the assembly of each cross-compiler that is at hand."""

import re
import shutil
import subprocess

import pytest

from tests.helpers import ROOT

COMPILERS = {"gcc": ["aarch64-linux-gnu-gcc"], "clang": ["clang", "--target=aarch64-linux-gnu"]}


def inner_loops(function):
    """The stretches from a label to the next branch, where that leads back to it."""
    for found in re.finditer(r"^(\.L\w+):(?=(.*?^\t(?:b|cb|tb)(?:\.?[a-z]{2}|n?z)?\t[^\n]*))", function, re.M | re.S):
        if found[2].endswith(found[1]) and "\tret" not in found[2]:
            yield found[2]


@pytest.mark.parametrize("command", COMPILERS.values(), ids=COMPILERS)
def test_no_loop_of_a_neon_tile_touches_the_stack(command):
    if not (shutil.which(command[0]) and shutil.which(COMPILERS["gcc"][0])):  # which brings the headers
        pytest.skip("there is no such compiler for Arm")
    flags = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-S", "-o", "-", f"-I{ROOT / 'csrc'}"]
    assembly = subprocess.run(
        [*command, *flags, ROOT / "csrc/isa/neon.c"], capture_output=True, text=True, check=True
    ).stdout
    tiles = dict(re.findall(r"^(tile_\d_\d):(.*?)^\t\.size", assembly, re.M | re.S))
    loops = [loop for tile in tiles.values() for loop in inner_loops(tile) if "fmla" in loop]
    assert len(loops) >= 20 and max(loop.count("fmla") for loop in inner_loops(tiles["tile_5_4"])) >= 20
    assert [line for loop in loops for line in loop.splitlines() if "[sp" in line or "[x29" in line] == []
