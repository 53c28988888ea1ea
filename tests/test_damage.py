import random
import shutil

import pytest

import fastseq
from fastseq.files import LARGEST_SETTINGS, LARGEST_VOCABULARY_FILE
from tests.damage import READERS, check, prepare


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    prepare(folder := tmp_path_factory.mktemp("originals"))
    return folder


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_refused_clearly_and_in_little_memory(originals, tmp_path, name):
    READERS[name][0](shutil.copytree(originals / name, tmp_path / name))
    assert "refused" in {check(originals, name, random.Random(seed)) for seed in range(40)}


@pytest.mark.parametrize(("name", "file"), [("params", "weights.safetensors"), ("run", "checkpoints/last.safetensors")])
def test_one_flipped_bit_in_a_weight_is_noticed(originals, tmp_path, name, file):
    path = shutil.copytree(originals / name, tmp_path / name) / file
    data = path.read_bytes()
    path.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    with pytest.raises(ValueError, match="its checksum does not match"):
        READERS[name][0](tmp_path / name)


@pytest.mark.parametrize(
    ("file", "limit"), [("config.json", LARGEST_SETTINGS), ("tokenizer.json", LARGEST_VOCABULARY_FILE)]
)
def test_an_oversized_file_is_refused_unread(originals, tmp_path, file, limit):
    folder = shutil.copytree(originals / "translator", tmp_path / "model")
    with (folder / file).open("r+b") as opened:
        opened.truncate(limit + 1)
    with pytest.raises(ValueError, match=f"{file} has {limit + 1:,} bytes"):
        fastseq.Translator.load(folder)
