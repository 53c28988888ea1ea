"""The order of `params` is the weight file's format. These files and figures are those of the first release."""

import json
from functools import partial

import numpy as np
import pytest

from fastseq import GPT, Bert, Transformer, TransformerXL
from tests.helpers import FIXTURES, assert_close

FOLDER = FIXTURES / "weights_v1"
RESULTS = json.loads((FOLDER / "results.json").read_bytes())
SIZES = {"d_model": 4, "n_heads": 2, "n_layers": 2, "d_ff": 6}
IDS = np.arange(10).reshape(2, 5) * 3 % 7
MODELS = {
    "gpt": partial(GPT, 7, max_len=5),
    "xl": partial(TransformerXL, 7, mem_len=3),
    "transformer": partial(Transformer, 7),
    "transformer_two_tables": partial(Transformer, 7, 8, pre_norm=True),
    "bert_masked": partial(Bert, 7, max_len=5),
    "bert_token": partial(Bert, 7, max_len=5, head="token", n_classes=7),
    "bert_sequence": partial(Bert, 7, max_len=5, head="sequence", n_classes=7),
    "bert_none": partial(Bert, 7, max_len=5, head="none"),
}


def digest(x, shift=0):
    return np.vdot(x, np.cos(shift + np.arange(x.size)))


@pytest.mark.parametrize("name", MODELS)
def test_a_seed_draws_the_released_weights(name):
    params = MODELS[name](**SIZES).params
    assert_close(sum(digest(param, i) for i, param in enumerate(params)), RESULTS[name]["drawn"])


@pytest.mark.parametrize("name", MODELS)
def test_a_released_file_gives_the_released_loss_and_gradients_under_dropout(name, compiled):
    model = MODELS[name](**SIZES)
    model.load_params(FOLDER / f"{name}.safetensors")
    np.random.seed(1)
    if name == "bert_none":
        hs = model.encode(IDS, train_flg=True)
        model.encode_backward(np.cos(np.arange(hs.size)).reshape(hs.shape))
        loss = hs.sum()
    else:
        loss = model.forward(IDS, IDS[:, 0] if name == "bert_sequence" else IDS[::-1])
        model.backward()
    assert_close(loss, RESULTS[name]["loss"])
    assert_close([digest(grad) for grad in model.grads], RESULTS[name]["grads"], 1e-4)
