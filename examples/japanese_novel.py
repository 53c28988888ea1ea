"""Trains a small GPT on a novel from Aozora Bunko, such as Natsume Soseki's "I Am a Cat", and samples from it.

    python examples/japanese_novel.py wagahaiwa_nekodearu.txt neko

The text needs no segmenting. Its ruby markup is taken out here only so that the model does not imitate it.
"""

import argparse
import re
import tempfile
from pathlib import Path

import fastseq

MARKUP = re.compile("《.*?》|\uff3b\uff03.*?\uff3d|\uff5c")  # readings, editors' notes, and where a reading starts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("novel", type=Path)
    parser.add_argument("out", type=Path, help="the model folder; a run that is in it is resumed")
    parser.add_argument("--encoding", default="utf-8", help="Aozora Bunko's own files are cp932")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "novel.txt")
        text.write_text(MARKUP.sub("", "\n".join(fastseq.read_lines(args.novel, args.encoding))), encoding="utf-8")
        generator = fastseq.train_lm(text, args.out, settings={"training": {"max_steps": args.steps}}, resume=True)

    for prompt in "吾輩は", "主人は":
        print(prompt, end="")
        for piece in generator.stream(prompt, 80, temperature=0.8, top_p=0.9, repetition_penalty=1.1, seed=0):
            print(piece, end="", flush=True)
        print("\n")


if __name__ == "__main__":
    main()
