"""The `export` and `quantize` commands."""

import argparse
from pathlib import Path
from typing import get_args

from fastseq.cli.options import add_revision, checkpoint_of
from fastseq.io.checkpoint import Checkpoint
from fastseq.tasks.export import export
from fastseq.tasks.gguf.llama import GgufWeights, export_gguf
from fastseq.training.report import tell


def _add_model_and_out(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or an adapter: its folder or Hugging Face name")
    parser.add_argument("--out", required=True, metavar="PATH", help=out)
    add_revision(parser)


def add_export(parser: argparse.ArgumentParser) -> None:
    _add_model_and_out(parser, "the folder to write, which must not already contain a model, or a new .gguf file")
    summary = "the format of a GGUF file's weights; int8 is Q8_0, and int4 is Q4_0 (default: float16)"
    parser.add_argument("--weights", choices=get_args(GgufWeights), help=summary)
    parser.set_defaults(action=_export)


def _export(options: argparse.Namespace) -> None:
    is_gguf = options.out.lower().endswith(".gguf")
    if not is_gguf and options.weights not in (None, "float32"):
        raise ValueError("--weights is for an --out that ends in .gguf; for a quantised folder, use `fastseq quantize`")
    checkpoint = Checkpoint(options.model, revision=options.revision, weights="float32")
    if is_gguf:
        export_gguf(checkpoint, Path(options.out), options.weights or "float16")
    else:
        export(checkpoint, options.out)
    tell(f"wrote {options.out}")


def add_quantize(parser: argparse.ArgumentParser) -> None:
    _add_model_and_out(parser, "the folder to write, which must not already contain a model")
    summary = "int8 barely changes the results; int4 is smaller, but makes a small model noticeably worse"
    parser.add_argument("--weights", choices=["int8", "int4"], required=True, help=summary)
    parser.set_defaults(action=_quantize)


def _quantize(options: argparse.Namespace) -> None:
    export(checkpoint_of(options), options.out)
    tell(f"wrote {options.out}")
