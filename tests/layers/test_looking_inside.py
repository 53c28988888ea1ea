"""`capture` and `print`."""

import copy

import numpy as np
import pytest

import fastseq
from tests.helpers import assert_close
from tests.layers.own_parts import SquaredReLU
from tests.models.catalog import FAMILIES, LENGTHS, SIZES, TS, XS, V


@pytest.mark.parametrize("name", ["gpt", "qwen3", "bert_masked", "t5", "vit", "better_rnnlm"])
def test_every_layer_that_runs_can_be_captured_without_changing_the_result(name, compiled):
    model, batch = FAMILIES[name].model(), FAMILIES[name].batch()

    def step():
        np.random.seed(0)
        loss = model.forward(*batch.inputs, **batch.options)
        model.backward()
        return [loss, *copy.deepcopy(model.grads)]

    for path in model.named_layers():
        getattr(model, "reset_state", tuple)()
        expected = step()
        getattr(model, "reset_state", tuple)()
        with fastseq.capture(model, path) as captured:
            for actual, wanted in zip(step(), expected, strict=True):
                assert_close(actual, wanted)
        assert captured[path].output is not None and captured[path].gradient is not None, path


def test_hidden_states_are_unpacked(compiled):
    model = FAMILIES["bert_masked"].model()
    mask = np.arange(5) < LENGTHS[:, None]
    with fastseq.capture(model, "stack.blocks.*") as captured:
        hs = model.encode(XS, mask)
    assert list(captured) == ["stack.blocks.0", "stack.blocks.1"]
    assert_close(captured["stack.blocks.1"].output, hs)


def test_saliency_reaches_the_embeddings_of_a_frozen_model(compiled):
    model = fastseq.Llama(V, tied=False, **SIZES)
    model.forward(XS, TS)
    model.backward()
    expected = model.table.grads[0].copy()
    model.freeze()
    with fastseq.capture(model, "table") as captured:
        model.forward(XS, TS)
        model.backward()
    summed = np.zeros_like(expected)
    np.add.at(summed, XS, captured["table"].gradient)
    assert_close(summed, expected)


def test_a_decoding_step_is_captured_too(compiled):
    model = FAMILIES["llama"].model()
    decoding = model.start_decoding([[1]])
    for _ in range(3):
        decoding.step([2])
    with fastseq.capture(model, "stack.final_norm") as captured:
        logits = decoding.step([3])
    assert_close(captured["stack.final_norm"].output[:, 0] @ model.table.W.T, logits)


def test_a_model_prints_as_a_tree():
    model = fastseq.Llama(V, **SIZES)
    fastseq.quantize(model, "int8")
    lines = str(model).splitlines()
    assert lines[0] == "Llama()  [320 parameters, 20 trainable]"
    assert lines[1] == "  table: TokenTable(W: 7 x 4 int8, scale=1)  [28 parameters, 0 trainable]"
    assert lines[3].startswith("    blocks.0-1: 2 x EncoderBlock(")
    assert "        up: Affine(W: 4 x 12 int8)  [48 parameters, 0 trainable]" in lines


def test_a_copy_made_while_capturing_runs_its_own_layers(compiled):
    model = FAMILIES["gpt"].model()
    expected = model.predict(XS)
    with fastseq.capture(model, "stack.blocks.0"):
        twin = copy.deepcopy(model)
    for param in model.params:
        param *= 2
    assert_close(twin.predict(XS), expected)


def test_a_head_and_a_layer_that_takes_no_seq_are_unpacked_too(compiled):
    model = FAMILIES["bert_sequence"].model()
    model.stack.blocks[0].feed_forward.activation = SquaredReLU()
    with fastseq.capture(model, "output_layer") as head, fastseq.capture(model, "*.activation") as inner:
        logits = model.predict(XS, np.arange(5) < LENGTHS[:, None])
    assert_close(head["output_layer"].output[:, 0], logits)
    assert inner["stack.blocks.0.feed_forward.activation"].output.shape == (3, 5, 6)
