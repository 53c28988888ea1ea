"""Text is cut only between words, or else between characters, and no script is a special case."""

import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastseq
from fastseq import Tokenizer, Translator
from fastseq.data import running_text
from fastseq.data.running_text import mapped_ids, read_chunks
from fastseq.tokenizer import vocabularies
from tests.helpers import FIXTURES
from tests.tasks.translation.test_translator import SOURCES, TARGETS
from tests.tokenizer.tokenizer_cases import FOLDER

TINY = {"model": {"d_model": 16, "n_layers": 1, "n_decoder_layers": 1, "d_ff": 16}, "training": {"max_steps": 2}}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kanji_lines(count, length=12):
    return ["".join(map(chr, row)) for row in np.random.randint(0x4E00, 0x4F00, (count, length))]


def test_a_translator_writes_and_labels_whole_characters(compiled):
    sources, targets = kanji_lines(200), kanji_lines(200)
    translator = fastseq.train_translation((sources, targets), None, "run", settings=TINY, progress=False)
    tokenizer = translator.tokenizer
    assert all("".join(tokenizer.pieces(tokenizer.encode(line))).strip() == line for line in targets)
    unseen = "猫 🐈"
    assert tokenizer.decode(tokenizer.encode(unseen)) == unseen
    translator.model.table.W[2:258] *= 9  # so that it writes stray bytes
    _, source, target = translator.attention(unseen)
    assert source[1:4] == ["猫 1/3", "猫 2/3", "猫 3/3"]
    assert "\ufffd" not in "".join([*source, *target, *translator.translate([*sources[:20], unseen])])


def test_a_sample_of_a_large_corpus_has_every_character(monkeypatch):
    monkeypatch.setattr(vocabularies, "MERGES_SAMPLE", 2000)
    lines = kanji_lines(3000)
    lines[1234] += "猫"
    sample = vocabularies._sample(lines)
    assert len(sample) < 200 and set("".join(sample)) == set("".join(lines))


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
def test_ctrl_c_is_heard_while_a_vocabulary_is_learned():
    code = """
import threading, fastseq.tokenizer.untrained as untrained
class Endless:
    def train_from_iterator(self, texts, trainer):
        import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # as deaf as the package is
        print(flush=True), threading.Event().wait()
untrained.train(Endless(), None, [])
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        os.kill(process.pid, signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]


def test_60000_words_on_one_line_stay_whole():
    words = [f"word{i}" for i in np.random.randint(50, size=60_000)]
    Path("text").write_text(" ".join(words), "utf-8")
    tokenizer = vocabularies.train_on_running_text(read_chunks("text"), "word", 100)
    assert len(mapped_ids(read_chunks("text"), tokenizer)) == 60_001  # with the line's end
    assert len(tokenizer) == 50 + 4


@pytest.mark.parametrize("name", ["smollm", "llama2", "roberta", "distilbert_cased"])
@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_a_file_in_chunks_gives_the_ids_of_the_whole(name, chunk, monkeypatch):
    text = "Hello world, the cat sat on the mat.\n\nNaïve café! It is  12 or</s> 345 the cat.\n" * 3
    Path("text").write_text(text, "utf-8")
    monkeypatch.setattr(running_text, "CHUNK", chunk)
    tokenizer = Tokenizer.from_pretrained(FOLDER / name)
    ids = mapped_ids(read_chunks("text"), tokenizer, special=True)
    whole = tokenizer.encode(text, special=True)
    assert "".join(tokenizer.pieces(ids)) == "".join(tokenizer.pieces(whole))
    assert ids.tolist() == whole or name == "llama2"  # whose tiny vocabulary has merges across spaces


def test_a_long_line_is_translated_in_parts_that_end_with_a_word_or_a_character():
    translator = Translator.load(FIXTURES / "translator_v1")
    translator.tokenizer = Tokenizer.train(["a zebra sees the cat"], "bpe", 262)
    translator.max_length = 8
    for line in "zebra, a zebra or the zebra sees zebra", "吾輩は猫である名前はまだ無い":
        parts = list(map(translator.tokenizer.decode, translator._parts(translator.tokenizer.encode(line))))
        assert len(parts) > 1 and (" " if " " in line else "").join(parts) == line


def test_lines_that_end_with_a_carriage_return_alone(command, compiled):
    data = "\r".join([*SOURCES, SOURCES[0], ""]).encode()
    assert command(f"translate {FIXTURES / 'translator_v1'}", data)[1].splitlines() == [*TARGETS, TARGETS[0]]
    Path("lines").write_bytes(data)
    assert fastseq.read_lines("lines") == [*SOURCES, SOURCES[0]]


@pytest.mark.parametrize(
    ("save", "cause"),
    [(lambda text: text.encode("utf-16-le"), "utf-16-le"), (lambda text: gzip.compress(text.encode()), "compressed")],
)
def test_a_file_that_is_not_plain_text_gets_the_likely_causes(save, cause, refusal):
    data = save("the cat sees the dog\n" * 50)
    Path("text").write_bytes(data)
    for line in (
        "train lm --text text --out run",
        "train translation --src text --tgt text --out run",
        f"evaluate {FIXTURES / 'language_model_v1'} --text text",
        f"translate {FIXTURES / 'translator_v1'}",
    ):
        assert cause in refusal(line, data)


def test_bleu_counts_characters_in_any_script_without_spaces():
    tibetan = ["བཀྲ་ཤིས་བདེ་ལེགས་ཁྱེད་རང་སྐུ་གཟུགས་བདེ་པོ་ཡིན་པས"]
    assert "tok:char" in fastseq.bleu(tibetan, tibetan).signature


def test_line_ends_of_both_kinds_are_refused_and_utf16_needs_no_mark():
    Path("lines").write_bytes(b"a\rb\rc\n")
    with pytest.raises(ValueError, match="carriage return alone"):
        fastseq.read_lines("lines")
    Path("lines").write_bytes("猫\na".encode("utf-16-le"))
    assert fastseq.read_lines("lines", "utf-16") == ["猫", "a"]


def test_the_first_releases_cuts_lose_no_text(monkeypatch):
    Path("text").write_text("the cat \n\n" * 9 + "sat")
    monkeypatch.setattr(running_text, "CHUNK", 12)
    first, *rest = running_text.read_chunks_by_lines("text", "utf-8")
    assert first == "the cat \n\nthe cat " and "".join([first, *rest]) == "".join(read_chunks("text"))
