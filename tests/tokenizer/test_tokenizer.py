import pickle

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fastseq import Tokenizer, read_lines

LINES = ["A dog, it runs.", "The dog's ball runs away!", "吾輩は猫である。名前はまだ無いが。", "<s> and </s>"] * 5
BPE = Tokenizer.train(LINES, vocab_size=300)


@given(st.text())
@example("  がか\u3099 ｶﾞ\t</s> <s>\r")
def test_bpe_gives_back_any_text(text):
    ids = BPE.encode(text)
    assert BPE.decode(ids) == text and not {BPE.start_id, BPE.end_id} & set(ids)


def test_bpe_gives_back_a_novel(data_folder):
    lines = read_lines(data_folder / "text" / "wagahaiwa_nekodearu.txt")
    tokenizer = Tokenizer.train(lines[:300], vocab_size=1000)
    assert [tokenizer.decode(ids) for ids in tokenizer.encode_batch(lines)] == lines


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "word", "char"])
def test_each_kind_gives_back_its_own_text_also_after_saving(kind, tmp_path):
    tokenizer = Tokenizer.train(LINES, kind, 400)
    tokenizer.save(tmp_path / "t.json")
    encoded = tokenizer.encode_batch(LINES)
    for same in tokenizer, Tokenizer.load(tmp_path / "t.json"), pickle.loads(pickle.dumps(tokenizer)):
        assert same.encode_batch(LINES) == encoded and len(same) <= 400
        assert [same.decode([same.start_id, *ids, same.end_id]) for ids in encoded] == LINES
    assert len(tokenizer.pieces(encoded[0])) == len(encoded[0])
    assert ("<unk>" in tokenizer.decode(tokenizer.encode("A Ω"))) == (kind != "bpe")


def test_bad_input_is_named(tmp_path):
    (tmp_path / "t.json").write_text("{")
    for call, message in [
        (lambda: Tokenizer.train("one string"), "lines must be a list of strings"),
        (lambda: Tokenizer.train(LINES, "unigram"), "kind must be one of"),
        (lambda: Tokenizer.train(LINES, vocab_size=10**12), "vocab_size must be at most"),
        (lambda: Tokenizer.load(tmp_path / "t.json"), "cannot be loaded as a tokenizer"),
        (lambda: BPE.encode(LINES), "encode_batch takes a list"),
        (lambda: BPE.encode("\ud800"), "surrogate"),
        (lambda: BPE.decode([300]), "ids holds 300"),
    ]:
        with pytest.raises((TypeError, ValueError, IndexError), match=message):
            call()
