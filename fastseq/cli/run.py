"""The `run` command."""

import argparse
from pathlib import Path

from fastseq.cli.options import add_precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "fastseq run [-v] [--verify | --force] [--keep NAME] [--profile] [--precision P] script.py [its arguments]"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="explain why each definition is replaced or kept")
    summary = (
        "run each definition that differs from the book's beside fastseq's, replace those that agree, and say what "
        "differs in the others. It is meant for code that you typed in or pasted, in any folder or in the script"
    )
    parser.add_argument("--verify", action="store_true", help=summary)
    summary = (
        "also replace the definitions that differ from the book's, and name them. This ignores your edits. "
        "They must be in folders named as the book's are, and take the book's arguments"
    )
    parser.add_argument("--force", action="store_true", help=summary)
    summary = "keep your definition of NAME, and all that use it, even with --force; may be repeated"
    parser.add_argument("--keep", action="append", default=[], metavar="NAME", help=summary)
    summary = (
        "at the end, print the time spent in each layer, excluding the layers inside it. "
        "Measuring adds about a microsecond to every Python call"
    )
    parser.add_argument("--profile", action="store_true", help=summary)
    add_precision(parser, "float32")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python file, followed by its own arguments")
    parser.set_defaults(parser=parser)


def run_script(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    from fastseq.book.runner import importer, script

    argv = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not argv:
        parser.error("name the script to run")
    try:
        code = Path(argv[0]).read_bytes()
        importer.start(options.force, options.verbose, options.keep, options.verify)
    except OSError as error:
        parser.error(f"cannot open {argv[0]!r}: {error.strerror}")
    except ValueError as error:
        parser.error(str(error))
    script.run(code, argv, options.profile)
