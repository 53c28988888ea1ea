import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastseq import TextBatches
from fastseq.data import running_text
from fastseq.data.running_text import mapped_ids, read_chunks
from fastseq.tokenizer.text_stream import TextStream
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.tokenizer.vocabularies import train_on_running_text

TEXT = "吾輩は猫である。\n\n  名前は <unk> まだ無い </s> <0x41> 🐈\n"
BYTES = train_on_running_text([TEXT], "bpe", 300)
BYTE_MERGES = Tokenizer.train([TEXT], "bpe", 270)  # like GPT-2's, they straddle characters


@pytest.mark.parametrize("chunk", [1, 4, 1000])
@pytest.mark.parametrize(
    ("saved", "encoding"),
    [(TEXT, "utf-8"), ("\ufeff" + TEXT.replace("\n", "\r\n") + "\r\n" * 3, "utf-8"), (TEXT[:-1], "utf-16")],
)
def test_a_file_reads_the_same_however_it_was_saved_or_cut(saved, encoding, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(running_text, "CHUNK", chunk)
    (tmp_path / "text").write_bytes(saved.encode(encoding))
    ids = mapped_ids(read_chunks(tmp_path / "text", encoding), BYTES, tmp_path)
    assert isinstance(ids, np.memmap) and BYTES.decode(ids) == TEXT
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


def test_words_are_cut_at_whitespace_and_marks_stay_text():
    words = train_on_running_text([TEXT], "word", 100)
    ids = words.encode(TEXT)
    assert words.decode(ids) == TEXT.replace("  ", "") and max(ids) < len(words) == len(set(ids)) + 2
    assert words.encode("<unk>") == words.encode("unseen") and words.end_id not in ids


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), min_size=1), st.data())
def test_a_stream_never_splits_a_character(text, data):
    cut = data.draw(st.integers(0, len(text) - 1))
    stream = TextStream(BYTES, BYTES.encode(text[:cut]))
    assert "".join(map(stream.add, BYTES.encode(text[cut:]))) == text[cut:]
    assert "".join(map(TextStream(BYTE_MERGES, []).add, BYTE_MERGES.encode(TEXT + text))) == TEXT + text


def test_a_stream_of_words_keeps_its_spaces():
    words = train_on_running_text(["a b\nc\n\nd e"], "word", 100)
    assert "".join(map(TextStream(words, words.encode("a")).add, words.encode("b\nc\n\nd e"))) == " b\nc\n\nd e"


@given(st.integers(2, 200), st.integers(1, 7), st.integers(1, 9), st.booleans())
def test_batches_cover_the_text(count, lanes, steps, shuffle):
    batches = TextBatches(np.arange(count), lanes, steps, shuffle=shuffle)
    once = [batch.inputs for batch in batches.once()]
    assert sorted(t for _, ts in once for t in ts[ts >= 0]) == list(range(1, count))
    assert sum(batch.tokens for batch in batches.once()) == count - 1 and len({xs.shape for xs, _ in once}) == 1

    xs, ts = (np.hstack(side) for side in zip(*(batch.inputs for batch in batches(3)), strict=True))
    assert (ts == xs + 1).all() and set(ts.ravel()) == set(range(1, count))
    assert shuffle or (xs[:, 1:] == ts[:, :-1] % (count - 1)).all()
