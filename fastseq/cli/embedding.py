"""The `embed` command."""

import argparse
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastseq.cli.options import add_encoding, add_model, checkpoint_of, input_lines, load_task
from fastseq.files import replacing
from fastseq.notices import adding_up_notices
from fastseq.tasks.embedding import Embedder
from fastseq.tasks.meter import Meter
from fastseq.training.report import tell


def add_embed(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a text encoder")
    parser.add_argument(
        "text", nargs="?", metavar="FILE", help="a file with one text per line (default: standard input)"
    )
    summary = "the file to write: a float32 array with one row for each input line, including blank lines"
    parser.add_argument("--out", required=True, metavar="FILE.npy", help=summary)
    add_encoding(parser)
    parser.set_defaults(action=_embed)


def _write_header(file: BinaryIO, count: int, width: int) -> None:
    """NumPy pads the header, so its length does not depend on the count."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, width)})


def _embed(options: argparse.Namespace) -> None:
    out = Path(options.out)
    if out.suffix.lower() != ".npy" or not out.parent.is_dir():
        raise ValueError(f"--out must be a name that ends in .npy, in a folder that exists, not {out}")
    if options.text is not None and Path(options.text).resolve() == out.resolve():
        raise ValueError(f"{out} is the input, and would be lost; choose another --out")
    embedder = load_task(Embedder, checkpoint_of(options), options)
    width = embedder.embed([]).shape[1]
    meter = Meter(float("inf"), "lines", tell)
    count = 0
    with adding_up_notices(), replacing(out) as file:
        _write_header(file, count, width)
        for lines in input_lines(options.encoding, [options.text or ""]):
            meter.at(count)
            file.write(embedder.embed(lines).astype("<f4").tobytes())
            count += len(lines)
        _write_header(file, count, width)
    tell(f"wrote {out}: {count:,} vectors of {width}")
