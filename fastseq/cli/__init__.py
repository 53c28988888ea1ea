"""The `fastseq` command: argument parsing and printing."""

import argparse
from collections.abc import Sequence

from fastseq.cli import run
from fastseq.cli.demo import run_demo
from fastseq.config import show_config
from fastseq.version import __version__

COMMANDS = {
    "info": (show_config, "show the backend, instruction set and threads in use"),
    "demo": (run_demo, "train a small language model on generated text, and time it against plain NumPy"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fastseq", description="Sequence-model layers on compiled kernels.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"fastseq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    summary = "run one of the book's scripts, unedited, on fastseq's layers"
    run_parser = commands.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    run.add_arguments(run_parser)

    options = parser.parse_args(argv)
    if options.command == "run":  # how it ends, even by Ctrl-C, is up to the script
        run.run_script(options, run_parser)
        return 0
    try:
        COMMANDS[options.command][0]()
    except KeyboardInterrupt:
        return 130
    return 0
