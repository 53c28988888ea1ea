import shutil

import numpy as np
import pytest

from fastseq.tasks.translation.toy import sentence_pair
from tests.helpers import FIXTURES

SMALL = """
[text]
vocab_size = 400
batch_tokens = 300
[model]
d_model = 32
n_layers = 1
n_decoder_layers = 1
d_ff = 64
[training]
checkpoint_every = 10
"""


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Works in a folder of generated files, and gives the command that trains on them."""
    monkeypatch.chdir(tmp_path)
    np.random.seed(0)
    for split, count in ("train", 1000), ("valid", 30):
        for side, lines in zip(("en", "ja"), zip(*(sentence_pair() for _ in range(count)), strict=True), strict=True):
            (tmp_path / f"{split}.{side}").write_text("".join(f"{line}\n" for line in lines))
    (tmp_path / "small.toml").write_text(SMALL)
    files = "--src train.en --tgt train.ja --valid-src valid.en --valid-tgt valid.ja"
    return f"train translation {files} --config small.toml --preset tiny --out run"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "translator_v1", tmp_path / "model")
