"""The `run` command."""

import argparse
from pathlib import Path

from fastseq.cli.options import add_precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "fastseq run [-v] [--force] [--keep NAME] [--profile] [--precision P] script.py [its arguments]"
    parser.add_argument("-v", "--verbose", action="store_true", help="explain why each definition is replaced or kept")
    summary = (
        "also replace the definitions that differ from the book's, and name them. This ignores your edits. "
        "It is meant for code that you typed in yourself, in folders named as the book's are"
    )
    parser.add_argument("--force", action="store_true", help=summary)
    summary = "keep your definition of NAME, and all that use it, even with --force; may be repeated"
    parser.add_argument("--keep", action="append", default=[], metavar="NAME", help=summary)
    summary = (
        "at the end, print the time spent in each layer, excluding the layers inside it. "
        "Measuring adds about a microsecond to every Python call"
    )
    parser.add_argument("--profile", action="store_true", help=summary)
    add_precision(parser)
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python file, followed by its own arguments")
    parser.set_defaults(parser=parser)


def run_script(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    from fastseq.book.runner import importer, script

    argv = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not argv:
        parser.error("name the script to run")
    try:
        code = Path(argv[0]).read_bytes()
        importer.start(options.force, options.verbose, options.keep)
    except OSError as error:
        parser.error(f"cannot open {argv[0]!r}: {error.strerror}")
    except ValueError as error:
        parser.error(str(error))
    script.run(code, argv, options.profile)
