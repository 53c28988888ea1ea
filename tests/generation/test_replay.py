"""Steps that are replayed from a tape."""

import copy
import functools
import gc
import weakref

import numpy as np
import pytest

import fastseq
from fastseq.generation import replay
from tests.helpers import assert_close, assert_same_bits, lively, normal
from tests.models import catalog
from tests.models.catalog import FAMILIES, SIZES
from tests.models.test_lora import adapted

CHANGES = {"plain": lambda model: None, "lora": adapted, "int4": lambda model: fastseq.quantize(model, "int4")}
MODELS = {name: FAMILIES[name].model for name in ("llama", "qwen3", "gemma3", "llama_style", "alibi")}
MODELS["gpt"] = lambda: lively(fastseq.GPT(catalog.V, max_len=12, **SIZES))
MODELS["wide"] = lambda: fastseq.Llama(catalog.V, d_model=256, n_heads=2, n_layers=1, d_ff=256, init_std=0.2)


def steps(model):
    random = np.random.default_rng(0)
    decoding = model.start_decoding(random.integers(7, size=(3, 2)))
    for step in range(20):
        if step % 6 == 5:
            decoding.select(random.integers(len(decoding._ids), size=2 + step // 6))
        yield decoding.step(random.integers(7, size=len(decoding._ids)))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", MODELS)
def test_a_replayed_step_has_the_bits_of_one_that_is_run(name, change, monkeypatch, compiled):
    model, replays = MODELS[name](), []
    CHANGES[change](model)
    monkeypatch.setattr(replay.Tape, "replay", lambda tape, usual=replay.Tape.replay: replays.append(usual(tape)))
    replayed = list(steps(model))
    assert len(replays) > 8
    monkeypatch.setattr(replay, "MOST_SEQUENCES", 0)
    assert_same_bits(replayed, list(steps(model)))


def test_a_tape_follows_its_cache_as_that_grows(monkeypatch, compiled):
    model = MODELS["llama"]()
    replayed = fastseq.sample(model, [[1], [2, 3, 4]], 600, seed=0)
    monkeypatch.setattr(replay, "MOST_SEQUENCES", 0)
    assert replayed == fastseq.sample(model, [[1], [2, 3, 4]], 600, seed=0)


def test_a_part_that_is_patched_is_called_at_every_step(compiled):
    model, calls = MODELS["llama"](), []
    down = model.stack.blocks[0].feed_forward.down
    down.forward = lambda x, usual=down.forward, **_: calls.append(1) or usual(x)
    assert len(list(steps(model))) == len(calls)


def test_a_finished_run_frees_its_cache_at_once(compiled):
    decoding = MODELS["llama"]().start_decoding([[1]])
    decoding.step([1]), decoding.step([1])
    cache = weakref.ref(decoding.cache)
    gc.disable()
    try:
        del decoding
        assert cache() is None
    finally:
        gc.enable()


def taped(model):
    decoding = model.start_decoding([[1]])
    for _ in range(3):
        decoding.step([2])
    return decoding


def test_a_tape_is_dropped_with_the_past_that_it_made(compiled):
    decoding = taped(model := MODELS["llama"]())
    fastseq.quantize(model, "int4")
    assert_close(decoding.step_to([[5]]), model.predict([[5]])[:, -1], 1e-4)


@pytest.mark.parametrize("kind", [fastseq.Affine, fastseq.GatedFeedForward, fastseq.MultiHeadAttention])
def test_a_class_that_is_patched_is_not_taped(kind, monkeypatch, compiled):
    @functools.wraps(usual := kind.forward)
    def halved(*arguments, **options):
        return usual(*arguments, **options) / 2

    monkeypatch.setattr(kind, "forward", halved)
    model = MODELS["llama"]()
    assert_close(taped(model).step([3]), model.predict([[1, 2, 2, 2, 3]])[:, -1], 1e-4)


def test_a_copy_of_a_cache_goes_on_by_itself(compiled):
    decoding = taped(model := MODELS["llama"]())
    decoding.cache = copy.deepcopy(decoding.cache, {id(layer): layer for layer in model.named_layers().values()})
    assert_close(decoding.step([3]), model.predict([[1, 2, 2, 2, 3]])[:, -1], 1e-4)


def test_steps_of_unequal_number_attend_to_their_own_memory(compiled):
    layer = fastseq.CrossAttention(fastseq.Fresh(8).attention(2))
    x, memory = normal(3, 8), fastseq.Memory(normal(5, 8), fastseq.Sequences([2, 3]))
    expected = layer.forward(x, seq=fastseq.Sequences([2, 1], memory=memory))
    assert_close(layer.forward(x, seq=fastseq.Cache(2, memory).advance([2, 1])), expected)
