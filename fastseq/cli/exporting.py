"""The `export` and `quantize` commands."""

import argparse

from fastseq.cli.options import add_revision, checkpoint_of
from fastseq.tasks.export import export
from fastseq.training.report import tell


def add_export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: its folder or Hugging Face name")
    summary = "the folder to write, which must not already contain a model"
    parser.add_argument("--out", required=True, metavar="DIR", help=summary)
    add_revision(parser)
    parser.set_defaults(action=_export, weights="float32")


def add_quantize(parser: argparse.ArgumentParser) -> None:
    add_export(parser)
    summary = "int8 barely changes the results; int4 is smaller, but makes a small model noticeably worse"
    parser.add_argument("--weights", choices=["int8", "int4"], required=True, help=summary)


def _export(options: argparse.Namespace) -> None:
    export(checkpoint_of(options), options.out)
    tell(f"wrote {options.out}")
