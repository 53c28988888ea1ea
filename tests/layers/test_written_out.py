"""A user's own blocks get what the built-in ones do: LoRA, int8 and replay."""

import copy

import numpy as np
import pytest

import fastseq
from fastseq.backends.tape import Tape
from tests.helpers import assert_close, assert_same_bits
from tests.layers.own_parts import RunningSum
from tests.layers.written_out import Block, with_own_blocks, with_subclassed_norms, with_swapped_blocks
from tests.models.catalog import FAMILIES, TS, XS

each_kind = pytest.mark.parametrize("change", [with_own_blocks, with_swapped_blocks, with_subclassed_norms])


def llama():
    model = FAMILIES["llama"].model()
    model.set_training(False)
    return model


@pytest.fixture
def replays(monkeypatch):
    calls = []
    monkeypatch.setattr(Tape, "replay", lambda tape, usual=Tape.replay: calls.append(usual(tape)))
    return calls


def decoded(model):
    decoding = model.start_decoding([[1, 2]])
    return [decoding.step([i % 7]) for i in range(12)]


@each_kind
@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_they_decode_by_replay_with_the_built_in_result(change, kind, replays, compiled):
    built_in = llama()
    own = change(copy.deepcopy(built_in))
    for model in (built_in, own) if kind == "int8" else ():
        fastseq.quantize(model, kind)
    assert sum(isinstance(param, fastseq.CompressedWeight) for param in own.params) == (9 if kind == "int8" else 0)
    logits = decoded(own)
    assert len(replays) == 10
    assert_same_bits(logits, decoded(built_in))


@each_kind
def test_they_take_lora_on_every_linear_layer_and_save_it(change, tmp_path, compiled):
    model = change(llama())
    fresh = copy.deepcopy(model)
    fastseq.add_lora(model, rank=2)
    assert sum(isinstance(layer, fastseq.LoRA) for layer in model.named_layers().values()) == 8
    fastseq.fit(model, fastseq.AdamW(0.05), [(XS, TS)], fastseq.TrainingPlan(max_steps=5), progress=False)
    assert model.forward(XS, TS) < fresh.forward(XS, TS)
    fastseq.save_adapter(model, tmp_path)
    fastseq.load_adapter(fresh, tmp_path)
    fastseq.merge_lora(model)
    assert_close(fresh.predict(XS), model.predict(XS))


class Plus(Block):
    def forward(self, x, *, seq):
        return super().forward(x, seq=seq) + x


def test_a_subclass_that_overrides_forward_is_run_and_not_replayed(replays, compiled):
    model = llama()
    model.replace("stack.blocks.*", Plus)
    fastseq.check_decoding(model, XS)
    assert not replays


def test_a_false_declaration_is_an_error_and_each_step_is_the_remedy(replays, compiled):
    class Wrong(Plus):
        uses_cache = replayable = True

    class Right(Block):
        uses_cache = replayable = True

        def forward(self, x, *, seq):
            return fastseq.each_step(np.add, super().forward(x, seq=seq), x)

    models = [llama(), llama()]
    for model, kind in zip(models, (Wrong, Right), strict=True):
        model.replace("stack.blocks.*", kind)
    with pytest.raises(RuntimeError, match="each_step"):
        decoded(models[0])
    fastseq.check_decoding(models[1], XS)
    assert len(replays) > 2


@pytest.mark.parametrize("how", ["merge_lora", "params", "attribute", "quantize"])
def test_a_change_between_two_steps_is_seen_by_the_next(how, replays, compiled):
    def run(model):
        decoding = model.start_decoding([[1]])
        for i in range(4):
            decoding.step([i])
        block = model.stack.blocks[-1]
        if how == "merge_lora":
            fastseq.merge_lora(model)
        elif how == "params":
            model.params[-1] = 2 * model.params[-1]
        elif how == "attribute":
            block.norms[1].eps = 1.0
        else:
            fastseq.quantize(block, "int4")
        return [decoding.step([5]), decoding.step([6])]

    model = llama()
    fastseq.add_lora(model)
    for param in model.trainable().params:
        param += 0.3
    plain = copy.deepcopy(model)
    plain.replayable = False
    expected = run(plain)
    assert not replays
    assert_same_bits(run(model), expected)
    assert replays


def test_a_body_that_is_a_model_is_checked_for_the_cache_too(compiled):
    class Body(fastseq.BaseModel):
        uses_cache = True

        def __init__(self):
            self.inner = fastseq.OverTime(RunningSum())

        def forward(self, x, *, seq):
            return self.inner.forward(x, seq=seq)

    fastseq.check_decoding(fastseq.LanguageModel(fastseq.Fresh(4).table(7), Body()), XS)


def test_a_backward_that_is_patched_on_its_class_is_called(monkeypatch, compiled):
    model, calls = FAMILIES["gpt"].model(), []
    usual = fastseq.Affine.backward
    monkeypatch.setattr(fastseq.Affine, "backward", lambda self, dout: calls.append(1) or usual(self, dout))
    model.forward(XS, TS)
    model.backward()
    assert len(calls) == 8
