"""The order of `params` is the weight file's format. Each file was recorded by the first version that had its model."""

import json

import numpy as np
import pytest

from tests.helpers import assert_close
from tests.models.catalog import BERT, FAMILIES, STORED, digest, drawn_digest, stored_results

RESULTS = json.loads((STORED / "results.json").read_bytes())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_seed_draws_the_recorded_weights(name):
    assert_close(drawn_digest(FAMILIES[name].make()), RESULTS[name]["drawn"])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_stored_file_gives_the_recorded_loss_and_gradients_under_dropout(name, compiled):
    model = FAMILIES[name].make()
    model.load_params(STORED / f"{name}.safetensors")
    results = stored_results(model, FAMILIES[name])
    assert_close(results["loss"], RESULTS[name]["loss"])
    assert_close(results["grads"], RESULTS[name]["grads"], 1e-4)


def test_so_does_that_of_an_encoder_with_no_head(compiled):
    model = BERT(head="none")
    expected = RESULTS["bert_none"]
    assert_close(drawn_digest(model), expected["drawn"])
    model.load_params(STORED / "bert_none.safetensors")
    np.random.seed(1)
    hs = model.encode(np.arange(10).reshape(2, 5) * 3 % 7, train_flg=True)
    model.encode_backward(np.cos(np.arange(hs.size)).reshape(hs.shape))
    assert_close(hs.sum(), expected["loss"])
    assert_close([digest(grad) for grad in model.grads], expected["grads"], 1e-4)
