"""LoRA, saving, shared prefixes and the formats of weights give the CPU's results on a GPU, or are refused by name."""

import pickle
import warnings

import numpy as np
import pytest

import fastseq
from fastseq import to_cpu, to_gpu
from fastseq.weights.lora import lora_layers, merge_if_possible
from fastseq.weights.roles import inner_layers
from tests.cuda.test_models import MODELS, assert_like_the_hosts, pair, trained
from tests.helpers import FIXTURES, assert_close, assert_same_bits, lively, normal
from tests.models import test_shared_prefixes as sharing
from tests.models.catalog import FAMILIES, SIZES, TS, XS, V, forward, laid_out_as, texts

PRETRAINED = [name for name in MODELS if isinstance(FAMILIES[name].make(), fastseq.PretrainedModel)]
WITH_LINEAR_LAYERS = [name for name in MODELS if inner_layers(FAMILIES[name].make())]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize("name", WITH_LINEAR_LAYERS)
def test_lora_trains_saves_loads_and_merges(cupy, launched, tmp_path, name):
    def run(model, fresh, folder):
        np.random.seed(2)
        fastseq.add_lora(model, rank=2)
        batch = FAMILIES[name].batch()
        for _ in range(2):  # A has no gradient until B has moved
            forward(model, batch)
            model.backward()
            fastseq.SGD(0.05).update(*model.trainable())
        fastseq.save_adapter(model, folder)
        fastseq.load_adapter(fresh, folder)
        assert_same_bits(map(to_cpu, fresh.params), map(to_cpu, model.params))
        matrices = [x for layer in lora_layers(fresh).values() for x in (layer.A, layer.B)]
        merge_if_possible(fresh)
        return [*matrices, *fresh.params, forward(fresh, batch)]

    hosts, devices = zip(pair(name), pair(name), strict=True)
    assert_like_the_hosts(cupy, run(*devices, tmp_path / "device"), run(*hosts, tmp_path / "host"))


@pytest.mark.parametrize("name", MODELS)
def test_weights_are_saved_loaded_and_pickled(cupy, tmp_path, name):
    host, device = pair(name)
    device.save_params(tmp_path / "weights.safetensors")
    other = to_gpu(FAMILIES[name].model(seed=1))
    other.load_params(tmp_path / "weights.safetensors")
    assert_like_the_hosts(cupy, pickle.loads(pickle.dumps(other)).params, host.params)


@pytest.mark.parametrize("name", PRETRAINED)
def test_an_export_has_the_same_bytes(cupy, tmp_path, name):
    host, device = pair(name)
    try:
        host.save_pretrained(tmp_path / "host")
    except ValueError as error:
        with pytest.raises(ValueError) as refusal:
            device.save_pretrained(tmp_path / "device")
        assert str(refusal.value) == str(error)
    else:
        device.save_pretrained(tmp_path / "device")
        assert files_in(tmp_path / "device") == files_in(tmp_path / "host")


@pytest.mark.parametrize("name", sorted(path.name for path in (FIXTURES / "adapters").iterdir()))
def test_an_adapter_from_peft_loads(cupy, name):
    models = [move(fastseq.from_pretrained(FIXTURES / "pretrained" / name)) for move in (to_gpu, to_cpu)]
    for model in models:
        fastseq.load_adapter(model, FIXTURES / "adapters" / name)
    assert_like_the_hosts(cupy, *(model.params for model in models))


def test_a_vocabulary_grows(cupy, launched):
    def run(model):
        np.random.seed(2)
        model.grow_vocabulary(V + 2)
        return [model.predict(XS + 2), *model.params]

    host, device = pair("qwen3")
    assert_like_the_hosts(cupy, run(device), run(host))


@pytest.mark.parametrize("name", sharing.MODELS)
def test_a_shared_prefix_is_computed_once(cupy, launched, monkeypatch, name):
    def run(move):
        np.random.seed(0)
        model = move(lively(sharing.MODELS[name]()))
        loss = model.forward(sharing.XS, sharing.TS, lengths=sharing.LENGTHS)
        model.backward()
        return [loss, *model.trainable().grads]

    def project(layer, x, *more, usual=fastseq.MultiHeadAttention._project, **options):
        tokens.append(len(x))
        return usual(layer, x, *more, **options)

    tokens = []
    monkeypatch.setattr(fastseq.MultiHeadAttention, "_project", project)
    results = run(to_gpu)
    assert set(tokens) == {sharing.DISTINCT}
    assert_like_the_hosts(cupy, results, run(to_cpu))


@pytest.mark.parametrize("name", [name for name in laid_out_as(texts) if name in MODELS])
def test_log_probabilities(cupy, launched, name):
    def run(model):
        np.random.seed(2)
        found = model.log_probabilities(XS, TS)
        model.log_probabilities_backward(normal(len(XS), seed=1))
        return found, model.grads

    (expected, expected_grads), (found, grads) = map(run, pair(name))
    assert_close(found, expected, 1e-4)
    assert_like_the_hosts(cupy, grads, expected_grads)


def test_a_block_that_does_not_repeat_itself_is_not_recomputed_in_silence(cupy, launched):
    offsets = iter(range(9))

    class Drifting(fastseq.Tanh):
        def forward(self, x):
            return super().forward(x + next(offsets))

    stack = fastseq.Stack([Drifting()])
    stack.recompute = True
    out = stack.forward(to_gpu(normal(2, 3, 4)))
    with pytest.raises(RuntimeError, match="another result"):
        stack.backward(out)


def test_bfloat16_weights_become_float32(cupy, launched, tmp_path):
    lively(fastseq.Llama(V, **SIZES)).save_pretrained(tmp_path)
    host, device = (fastseq.from_pretrained(tmp_path, weights="bfloat16") for _ in range(2))
    assert any(isinstance(W, fastseq.CompressedWeight) for W in device.params)
    losses = []
    for model in to_gpu(device), host:
        np.random.seed(2)
        fastseq.add_lora(model, rank=2)
        losses.append(trained(model, (XS, TS), fastseq.Momentum(0.3)))
    assert_close(*losses, 1e-4)
    assert_like_the_hosts(cupy, device.params, host.params)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_weights_are_refused(cupy, tmp_path, kind):
    host, device = pair("llama")
    with pytest.raises(ValueError, match="on the host, to be quantised"):
        fastseq.quantize(device, kind)
    fastseq.quantize(host, kind)
    with pytest.raises(ValueError, match=f"{kind} weights run only on the CPU"):
        to_gpu(host)
    host.save_params(tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match="need a float32 model on the CPU"):
        device.load_params(tmp_path / "weights.safetensors")


def test_the_precision_bf16_is_refused(cupy, launched):
    _, model = pair("llama")
    with warnings.catch_warnings(action="ignore"):  # a processor may lack it
        fastseq.set_precision("bf16")
    with pytest.raises(ValueError, match="the precision bf16 runs only on the CPU"):
        model.predict(XS)
    fastseq.set_precision("float32")
    assert model.predict(XS).shape == (*XS.shape, V)
