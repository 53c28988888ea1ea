"""Every entry script of the book, unedited, on shortened data. It needs checkouts, which the project does not hold."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastseq
from fastseq.book.runner.fingerprints import MODULE_OF, MODULES

SCRIPTS = {  # each after any whose saved weights it needs, and before any that overwrites those it needs
    "ch01": "forward_net show_spiral_dataset train train_custom_loop",
    "ch02": "count_method_big count_method_small most_similar ppmi show_ptb similarity",
    "ch03": "cbow_predict train",
    "ch04": "eval train",
    "ch05": "train train_custom_loop",
    "ch06": "clip_grads eval rnn_gradient_graph train_better_rnnlm train_rnnlm",
    "ch07": "generate_better_text generate_text show_addition_dataset train_seq2seq",
    "ch08": "visualize_attention train",
}
EDITIONS = {"BOOK_DIR": list(SCRIPTS), "KOREAN_BOOK_DIR": ["ch06"]}


def shorten_ptb(source, target):
    """The training text keeps every word, in the order of first appearance, so that the ids stay the same."""
    words = (source / "ptb.train.txt").read_text().replace("\n", "<eos>").split()
    (target / "ptb.train.txt").write_text(" ".join(dict.fromkeys(words)))
    for name in "ptb.valid.txt", "ptb.test.txt":
        (target / name).write_text("".join((source / name).read_text().splitlines(True)[:40]))


def shorten_questions(path):
    """Likewise for the characters."""
    seen, kept = set(), []
    for i, line in enumerate(path.read_text().splitlines(True)):
        if i < 400 or not seen >= set(line):
            seen |= set(line)
            kept.append(line)
    path.write_text("".join(kept))


@pytest.fixture(scope="module")
def book(tmp_path_factory, data_folder):
    copies = {}

    def copy_of(edition):
        if not os.environ.get(edition):
            pytest.skip(f"{edition} does not name a checkout of the book")
        if edition not in copies:
            unwanted = shutil.ignore_patterns(".git", "*.zip", "ptb.*.*", "BetterRnnlm.pkl")
            root = Path(
                shutil.copytree(os.environ[edition], tmp_path_factory.mktemp(edition) / "book", ignore=unwanted)
            )
            shorten_ptb(data_folder / "ptb", root / "dataset")
            for name in "addition.txt", "date.txt":
                shorten_questions(root / "dataset" / name)
            copies[edition] = root
        return copies[edition]

    return copy_of


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("edition", EDITIONS)
def test_every_definition_is_recognised(book, edition):
    (book(edition) / "everything.py").write_text(f"import {', '.join(MODULES)}")
    done = python(book(edition), "-m", "fastseq", "run", "everything.py")
    assert done.stderr == f"fastseq: replaced {len(MODULE_OF)} of the book's definitions\n"


@pytest.mark.parametrize(
    ("edition", "chapter", "script"),
    [
        (edition, ch, script)
        for edition, chapters in EDITIONS.items()
        for ch in chapters
        for script in SCRIPTS[ch].split()
    ],
)
def test_a_script_runs_to_its_end(book, edition, chapter, script):
    folder = book(edition) / chapter
    if script == "count_method_big":
        pytest.importorskip("sklearn", reason="without scikit-learn, the script's SVD takes very long")
    done = python(folder, "-m", "fastseq", "run", f"{script}.py")
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("fastseq:")]
    assert "kept" not in line and "nan" not in done.stdout.split()
    if edition == "KOREAN_BOOK_DIR" and script.startswith("train"):
        assert "| 에폭 1 |  반복 1 /" in done.stdout and "퍼플렉서티 평가 중" in done.stdout


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("ch06.rnnlm", "Rnnlm"),
        ("ch06.better_rnnlm", "BetterRnnlm"),
        ("ch07.seq2seq", "Seq2seq"),
        ("ch07.peeky_seq2seq", "PeekySeq2seq"),
        ("ch08.attention_seq2seq", "AttentionSeq2seq"),
    ],
)
def test_the_book_loads_what_fastseq_saves(book, module, name, compiled):
    root, model = book("BOOK_DIR"), getattr(fastseq, name)(9, 6, 6)
    for param in model.params:
        param *= 4
    model.save_params(root / f"{name}.pkl")
    arguments = [[[1, 2, 3]], [[4, 5, 6]], *([False] if name == "BetterRnnlm" else [])]
    code = f"""import sys, numpy as np; sys.path.append("ch07"); from {module} import {name}
model = {name}(9, 6, 6); model.load_params(); print(model.forward(*map(np.array, {arguments})))"""
    model.load_params(root / f"{name}.pkl")
    assert float(python(root, "-c", code).stdout) == pytest.approx(model.forward(*arguments), rel=1e-5)
