"""Fine-tunes distilgpt2 on a text, by default Shakespeare, and shows what it writes before and after.

    python examples/finetune_distilgpt2.py bard

It is the Python form of `fastseq train lm --init distilbert/distilgpt2 --text F --out bard`. The folder takes 1.7 GB.
"""

import argparse
from pathlib import Path

import fastseq


def show(title: str, generator: fastseq.TextGenerator, prompt: str) -> None:
    print(f"--- {title} ---\n{prompt}{generator.generate(prompt, 60, top_k=40, seed=0)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the model folder; a run that is in it is resumed")
    parser.add_argument("--text", type=Path, help="a UTF-8 text file of your own")
    parser.add_argument("--prompt", default="ROMEO:\n")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="any language model that fastseq loads")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    show("before", fastseq.TextGenerator.load(args.model), args.prompt)
    text, settings = args.text or fastseq.datasets.tiny_shakespeare(), {"training": {"max_steps": args.steps}}
    show("after", fastseq.train_lm(text, args.out, init=args.model, settings=settings, resume=True), args.prompt)


if __name__ == "__main__":
    main()
