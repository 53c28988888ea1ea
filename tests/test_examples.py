import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from fastseq import Tokenizer, normalize, read_audio
from tests.helpers import FIXTURES, MINILM, ROOT, from_hub

TEXT = "the cat sat on the mat\na dog ran\n" * 100


def train_on(folder, train, test):
    (folder / "ptb.train.txt").write_bytes(train)
    (folder / "ptb.test.txt").write_bytes(test)
    command = [sys.executable, ROOT / "examples" / "train_rnnlm_ptb.py", folder, "--epochs", "3"]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_ptb_script_reads_text_as_people_save_it(tmp_path):
    untidy = "\ufeff" + TEXT.replace("\n", "\r\n\r\n").rstrip()
    outputs = [train_on(tmp_path, text.encode(), text.encode()).stdout for text in (TEXT, untidy)]
    clean, other = (re.search(r"test perplexity ([\d.]+)", output)[1] for output in outputs)
    assert clean == other


@pytest.mark.parametrize(("test", "message"), [(b"a zebra", "such as 'zebra'"), ("猫".encode("shift_jis"), "as UTF-8")])
def test_the_ptb_script_names_what_it_cannot_read(tmp_path, test, message):
    done = train_on(tmp_path, TEXT.encode(), test)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def output_of(script, *arguments):
    done = subprocess.run([sys.executable, ROOT / "examples" / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_novel_script_leaves_the_markup_out(tmp_path):
    (tmp_path / "novel").write_bytes("吾輩《わがはい》は猫である。\r\n".encode("cp932") * 200)
    output = output_of("japanese_novel.py", tmp_path / "novel", tmp_path / "run", "--encoding=cp932", "--steps=2")
    tokenizer = Tokenizer.load(tmp_path / "run" / "tokenizer.json")
    assert output.startswith("吾輩は") and len(tokenizer.encode("吾輩は猫である")) == 1 < len(
        tokenizer.encode("わがはい")
    )


def test_the_fine_tuning_script_shows_text_before_and_after(tmp_path):
    (tmp_path / "text").write_text("吾輩は猫である。\n" * 100)
    options = f"--model={FIXTURES / 'language_model_v1'}", f"--text={tmp_path / 'text'}", "--prompt=吾輩", "--steps=2"
    assert output_of("finetune_distilgpt2.py", tmp_path / "run", *options).count("---\n吾輩は猫") == 2


def test_the_similarity_script_finds_the_paraphrase():
    from_hub(MINILM)
    ranked = output_of("sentence_similarity.py").splitlines()
    assert "kitten" in ranked[1] and "stock market" in ranked[3]


def figures_of(script):
    return [float(number) for number in re.findall(r"^[a-z ]+: ([\d.]+)%?$", output_of(script), re.MULTILINE)]


def test_the_model_with_its_own_block_learns_to_add():
    (percent_right,) = figures_of("own_block.py")
    assert percent_right >= 90


def test_the_tagger_reads_both_ways():
    (percent_right,) = figures_of("bilstm_tagger.py")
    assert percent_right >= 99


def test_the_regressor_beats_repeating_the_last_value():
    error, error_of_repeating = figures_of("time_series.py")
    assert error < error_of_repeating / 10


def test_the_captioner_describes_unseen_pictures():
    (percent_right,) = figures_of("captioner.py")
    assert percent_right >= 90


def test_a_small_vit_learns_the_digits():
    pytest.importorskip("sklearn")
    (percent_right,) = figures_of("digits_vit.py")
    assert percent_right >= 95


def test_the_mixture_of_experts_learns_and_uses_every_expert():
    percent_right, least_share = figures_of("mixture_of_experts.py")
    assert percent_right >= 95 and least_share >= 10


def test_the_siamese_encoder_learns_its_pairs():
    from_hub(MINILM)
    before, after = figures_of("siamese_encoder.py")
    assert after < before / 4


def test_word2vec_puts_words_of_one_topic_together_and_overwrites_nothing(tmp_path):
    topics = [[f"{topic}{i}" for i in range(20)] for topic in ("猫", "car")]
    lines = (" ".join(np.random.choice(topics[i % 2], 200)) for i in range(100))
    (tmp_path / "text").write_text("\r\n".join(lines), encoding="utf-8-sig")
    arguments = tmp_path / "text", tmp_path / "vectors", "--width=8"
    output_of("word2vec.py", *arguments)
    header, *rows = (line.split(" ") for line in (tmp_path / "vectors").read_text(encoding="utf-8").splitlines())
    vectors = normalize(np.array([row[1:] for row in rows], float))
    nearest = np.argsort(-vectors @ vectors.T)[:, 1]
    assert header == ["40", "8"] and [row[0][0] for row in rows] == [rows[i][0][0] for i in nearest]
    with pytest.raises(AssertionError, match="must be a new file"):
        output_of("word2vec.py", *arguments)


def test_the_speaker_writes_a_recording_for_each_unseen_date(tmp_path):
    """Learning to speak takes minutes, so this checks only the path from text to sound."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    output_of("speech_synthesis.py", tmp_path / "out", "--examples=4", "--steps=30")
    header, *rows = (line.split(",") for line in (tmp_path / "out/dates.csv").read_text().splitlines())
    assert header == ["audio", "text"] and len(rows) == 4
    for name, text in rows:
        assert re.fullmatch(r"[A-Z][a-z]+ \d+ \d{4}", text) and read_audio(tmp_path / "out" / name).std() > 0.01
    assert len((ROOT / "examples/speech_synthesis.py").read_text().splitlines()) < 150
