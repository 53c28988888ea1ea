"""Saves a model with SmolLM2-135M's shapes and random weights, which both libraries then load."""

import argparse

import numpy as np

import fastseq

SMOLLM = {"vocab_size": 49152, "d_model": 576, "n_heads": 9, "n_kv_heads": 3, "n_layers": 30, "d_ff": 1536}
TINY = {"vocab_size": 50, "d_model": 24, "n_heads": 3, "n_kv_heads": 1, "n_layers": 2, "d_ff": 32}


def save_random_model(folder: str, tiny: bool) -> None:
    np.random.seed(0)
    sizes = TINY if tiny else SMOLLM
    # With smaller weights, greedy decoding would repeat one token, which would hide a wrong result.
    fastseq.Llama(**sizes, max_len=8192, rope_base=1e5, init_std=sizes["d_model"] ** -0.5).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--tiny", action="store_true")
    save_random_model(**vars(parser.parse_args()))
