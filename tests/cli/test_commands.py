import re
import subprocess
import sys

import pytest

import fastseq
from fastseq.backends.cpu import isa
from fastseq.cli import main


def test_info_says_what_is_in_use(capsys):
    fastseq.set_num_threads(3)
    isa.select("scalar")
    assert main(["info"]) == 0
    assert re.search(r"backend +compiled.*\ninstruction set +scalar .*\nthreads +3\n", capsys.readouterr().out)


def test_the_package_runs_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "fastseq", "--version"], text=True)
    assert output == f"fastseq {fastseq.__version__}\n"


@pytest.mark.parametrize("argv", [[], ["nonsense"]])
def test_a_missing_command_shows_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: fastseq" in capsys.readouterr().err


def test_the_demo_learns_and_reports_a_speed_up(capsys, compiled):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    after, before = map(int, re.search(r"such: (\d+)%, from (\d+)% before training", output).groups())
    assert after >= 95 and before <= 5
    assert re.search(r"^Speed-up: [\d.]+x$", output, re.MULTILINE)
