"""Trains Rnnlm on Penn Treebank with the settings of the book's chapter 6.

    python examples/train_rnnlm_ptb.py FOLDER

FOLDER holds ptb.train.txt and ptb.test.txt, one sentence a line.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import fastseq


def read_words(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None
    if not any(line.strip() for line in lines):
        raise SystemExit(f"{path} has no words")
    return [word for line in lines if line.strip() for word in (*line.split(), "<eos>")]


def load_ptb(folder: Path) -> tuple[np.ndarray, np.ndarray, int]:
    """-> training ids, test ids, vocabulary size. Ids go by first appearance, as in the book's weights."""
    train, test = read_words(folder / "ptb.train.txt"), read_words(folder / "ptb.test.txt")
    ids = {word: i for i, word in enumerate(dict.fromkeys(train))}
    if unknown := set(test) - ids.keys():
        raise SystemExit(f"ptb.test.txt has words that ptb.train.txt lacks, such as {min(unknown)!r}")
    return np.array([ids[word] for word in train]), np.array([ids[word] for word in test]), len(ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="write the weights to this .pkl or .safetensors file")
    args = parser.parse_args()
    if args.save and not args.save.parent.is_dir():
        parser.error(f"--save: there is no folder {args.save.parent}")

    started = time.perf_counter()
    train, test, vocab_size = load_ptb(args.folder)
    fastseq.show_config()

    np.random.seed(args.seed)
    model = fastseq.Rnnlm(vocab_size, wordvec_size=100, hidden_size=100)
    trainer = fastseq.RnnlmTrainer(model, fastseq.SGD(lr=20.0))
    trainer.fit(train[:-1], train[1:], args.epochs, batch_size=20, time_size=35, max_grad=0.25, eval_interval=200)
    if args.save:
        model.save_params(args.save)

    model.reset_state()
    print(f"test perplexity {fastseq.eval_perplexity(model, test):.2f}")
    print(f"wall time {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
