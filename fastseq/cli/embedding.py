"""The `embed` command."""

import argparse
import io
from pathlib import Path

import numpy as np

from fastseq.cli.language import add_revision
from fastseq.cli.options import add_device, add_encoding, add_weights, input_lines
from fastseq.data.lines import read_lines
from fastseq.files import write_atomically
from fastseq.tasks.embedding import Embedder
from fastseq.training.report import tell

LINES_AT_ONCE = 10_000  # input lines between two progress messages


def add_embed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or the Hugging Face name of an encoder")
    parser.add_argument("text", nargs="?", metavar="F", help="one text per line (default: standard input)")
    parser.add_argument("--out", required=True, metavar="F.npy", help="one vector per line, blank lines included")
    add_weights(parser)
    add_revision(parser)
    add_encoding(parser)
    add_device(parser)
    parser.set_defaults(action=_embed)


def _embed(options: argparse.Namespace) -> None:
    out = Path(options.out)
    if out.suffix.lower() != ".npy" or not out.parent.is_dir():
        raise ValueError(f"--out must be a name that ends in .npy, in a folder that exists, not {out}")
    embedder = Embedder.load(options.model, options.device, revision=options.revision, weights=options.weights)
    if options.text is None:
        lines = [line for chunk in input_lines(options.encoding) for line in chunk]
    else:
        lines = read_lines(options.text, options.encoding)
    parts = []
    for start in range(0, max(len(lines), 1), LINES_AT_ONCE):
        if start:
            tell(f"{start:,} of {len(lines):,} lines")
        parts.append(embedder.embed(lines[start : start + LINES_AT_ONCE]))
    content = io.BytesIO()
    np.save(content, vectors := np.concatenate(parts))
    write_atomically(out, content.getvalue())
    tell("wrote {}: {:,} vectors of {}".format(out, *vectors.shape))
