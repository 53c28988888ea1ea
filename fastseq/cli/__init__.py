"""The `fastseq` command: argument parsing and printing."""

import argparse
from collections.abc import Sequence

from fastseq.cli.demo import run_demo
from fastseq.config import show_config
from fastseq.version import __version__

COMMANDS = {
    "info": (show_config, "show the backend, instruction set and threads in use"),
    "demo": (run_demo, "train a small language model on generated text, and time it against plain NumPy"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastseq", description="Sequence-model layers on compiled kernels.")
    parser.add_argument("--version", action="version", version=f"fastseq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    try:
        COMMANDS[parser.parse_args(argv).command][0]()
    except KeyboardInterrupt:
        return 130
    return 0
