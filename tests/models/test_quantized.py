"""Models in int8 and int4: what they compute, how they are stored, and what cannot be done to them."""

import copy
import pickle

import numpy as np
import pytest

import fastseq
from fastseq import quantize
from fastseq.backends.compressed import CompressedWeight
from fastseq.weights.rounding import compressed
from tests.helpers import FIXTURES, MINILM, SMOLLM, assert_close, assert_same_bits, from_hub, normal, slow
from tests.models import catalog
from tests.models.catalog import FAMILIES, TS, XS
from tests.models.test_lora import IDS, WITH_BLOCKS, adapted

KINDS = ["int8", "int4"]
# A float twin does not round its inputs to 8 bits: this is four such steps. The op table holds that rounding exactly.
ROUNDING = 4 / 127
GRADIENT_ROUNDING = 2**0.5 * ROUNDING  # backward rounds as often again, and the errors are independent


def values(model):
    return [param.astype(np.float32) for param in model.params]


def with_twin(family, kind):
    """A quantised model, and a float one with the same rounded weights."""
    model, twin = family.model(), family.model()
    quantize(model, kind)
    for own, value in zip(twin.params, values(model), strict=True):
        own[...] = value
    return model, twin


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.0065), ("int4", 0.078)])
@pytest.mark.parametrize("shape", [(256, 64), (70, 19)])
def test_rounding_stays_near_and_keeps_zeros(kind, error, shape):
    W = normal(*shape)
    W[:, 3] = 0
    matrix = compressed("W", W, kind)
    assert np.linalg.norm(matrix.astype("f") - W) < error * np.linalg.norm(W) and not matrix[:, 3].any()
    assert_same_bits(
        [matrix[:, 5:18].astype("f"), matrix.T[np.array([7, -1])]], [matrix[:][:, 5:18], matrix[:].T[[7, -1]]]
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", WITH_BLOCKS)
def test_a_model_computes_with_its_rounded_weights_and_trains_the_rest(name, kind, either_backend):
    model, twin = with_twin(FAMILIES[name], kind)
    model.unfreeze()
    batch = FAMILIES[name].batch()
    loss, *grads = catalog.both_passes(model, batch)
    expected_loss, *expected = catalog.both_passes(twin, batch)
    assert_close(loss, expected_loss, ROUNDING)
    assert sum(isinstance(param, CompressedWeight) for param in model.params) > 4
    for param, grad, wanted in zip(model.params, grads, expected, strict=True):
        assert_close(grad, 0 * wanted if isinstance(param, CompressedWeight) else wanted, GRADIENT_ROUNDING)


@pytest.mark.parametrize("name", ["gpt", "qwen3", "transformer"])
def test_it_decodes(name, compiled):
    model, twin = with_twin(FAMILIES[name], "int4")
    decoding, expected = model.start_decoding(XS[:, :2]), twin.start_decoding(XS[:, :2])
    for ids in TS.T[:3].clip(0):
        assert_close(decoding.step(ids), expected.step(ids), ROUNDING)
    assert all(np.isfinite(best.score) for (best,) in fastseq.beam_search(model, XS[:, :2], 0, 1, 3))


def test_a_rows_result_does_not_depend_on_its_batch_and_an_outlier_spares_other_groups(each_isa):
    W, x = compressed("W", normal(200, 40), "int8"), normal(23, 200)
    x[:, 0] *= 100
    layer = fastseq.Affine(W)
    alone = np.where(np.arange(200) < 32, x, 0)
    whole = layer.forward(x)
    assert_same_bits([layer.forward(x[:rows]) for rows in range(23)], [whole[:rows] for rows in range(23)])
    assert_close(whole - layer.forward(alone), (x - alone) @ W.astype("f"), ROUNDING / 2)
    x[1, 5], x[2, 5] = np.nan, np.inf
    assert np.isnan(layer.forward(x)).all(axis=1).tolist() == [False, True, True] + [False] * 20


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("share", [1.0, 0.5, 0.25, -1.0])
def test_the_largest_products_do_not_saturate(each_isa, rows, share):
    W = np.tile(np.array([1, -1], "f"), (64, 32))
    x = np.tile(np.array([1, -1, share, -share, -1, -1, -1, -1], "f"), (rows, 8))
    layer = fastseq.Affine(compressed("W", W, "int8"))
    assert_close(layer.forward(np.abs(x)), np.abs(x) @ W, 1 / 127)
    assert_close(layer.forward(x), x @ W, 1 / 127)
    assert_close(layer.backward(np.abs(x) * W[0]), np.abs(x) * W[0] @ W.T, 1 / 127)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "masked", "xlm_roberta_sequence", "xlnet_token"])
def test_loading_quantised_is_loading_and_then_quantising(name, kind, tmp_path, compiled):
    folder = FIXTURES / "pretrained" / name
    with_adapter = adapted(fastseq.from_pretrained(folder))
    fastseq.save_adapter(with_adapter, tmp_path)
    for source, model in (folder, fastseq.from_pretrained(folder)), (tmp_path, with_adapter):
        quantize(model, kind)
        loaded = fastseq.from_pretrained(source, weights=kind)
        assert_same_bits([*values(loaded), loaded.predict(IDS)], [*values(model), model.predict(IDS)])


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_stored_and_copied_whole(kind, tmp_path, compiled):
    model = with_twin(FAMILIES["qwen3"], kind)[0]
    model.save_params(tmp_path / "own.safetensors")
    loaded = FAMILIES["qwen3"].model(seed=1)
    loaded.load_params(tmp_path / "own.safetensors")
    for other in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same_bits([other.predict(XS)], [model.predict(XS)])
        assert len(other.trainable().params) == len(model.trainable().params)


def test_a_stored_file_of_version_2_opens(compiled):
    model = FAMILIES["gpt"].model(seed=1)
    model.load_params(FIXTURES / "params_v2_int4.safetensors")
    assert {param.codes.bits for param in model.params if isinstance(param, CompressedWeight)} == {4, 8}
    assert_close(model.predict(XS), with_twin(FAMILIES["gpt"], "int4")[1].predict(XS), ROUNDING)


def test_lora_trains_over_it_and_resumes(tmp_path, compiled):
    def run(steps, out):
        model = with_twin(FAMILIES["llama"], "int8")[0]
        fastseq.add_lora(model)
        plan = fastseq.TrainingPlan(max_steps=steps)
        result = fastseq.fit(model, fastseq.AdamW(0.01), [(XS, TS)], plan, valid=[(XS, TS)], out=out, resume=True)
        return result.valid_loss

    assert run(2, tmp_path / "a") > run(20, tmp_path / "a") == run(20, tmp_path / "b")


def test_what_cannot_be_done_is_named(tmp_path):
    model, twin = with_twin(FAMILIES["gpt"], "int8")
    twin.save_params(tmp_path / "float.safetensors")
    twin.table.W[0] = np.nan
    mistakes = {
        "quantised already": lambda: quantize(model, "int4"),
        "table.W holds NaN": lambda: quantize(twin, "int8"),
        "no TokenTable": lambda: quantize(fastseq.Encoder(5, 2, 2), "int8"),
        "is tied to another weight": lambda: quantize(fastseq.BetterRnnlm(5, 2, 2), "int8"),
        "must be float32": lambda: quantize(FAMILIES["gpt"].model(dtype=np.float64), "int8"),
        "cannot hold quantised": lambda: model.save_params(tmp_path / "half.pkl"),
        "has float weights": lambda: model.load_params(tmp_path / "float.safetensors"),
        "in float32 to export": lambda: model.save_pretrained(tmp_path),
        "before it is quantised": lambda: fastseq.check_decoding(model, XS),
        "only on the CPU": lambda: fastseq.to_gpu(model),
        "cannot be changed": lambda: np.multiply(model.table.W, 2, out=model.table.W),
        "no float matrix": lambda: fastseq.merge_lora(adapted(copy.deepcopy(model))),
        "when it is transposed": lambda: fastseq.Affine(model.table.W).forward(np.ones((1, len(model.table.W)))),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises((ValueError, TypeError), match=cause):
            mistake()


@slow
@pytest.mark.parametrize(("kind", "limit"), [("int8", 1.01), ("int4", 1.21)])
def test_smollms_perplexity(kind, limit, data_folder, compiled):
    text = (data_folder / "text" / "tinyshakespeare.txt").read_text()[:20000]
    ids = np.reshape(fastseq.Tokenizer.from_pretrained(from_hub(SMOLLM)).encode(text)[: 8 * 257], (8, 257))
    with fastseq.no_backward():
        perplexity = np.exp(fastseq.from_pretrained(SMOLLM, weights=kind).forward(ids[:, :-1], ids[:, 1:]))
    print(f"perplexity {perplexity:.2f} in {kind}")
    assert perplexity < limit * 46.2


@slow
def test_smollms_lora_gradient_in_int8_points_the_same_way(data_folder, compiled):
    text = (data_folder / "text" / "tinyshakespeare.txt").read_text()[:5000]
    ids = np.reshape(fastseq.Tokenizer.from_pretrained(from_hub(SMOLLM)).encode(text)[: 4 * 129], (4, 129))
    gradients = []
    for kind in "float32", "int8":
        model = fastseq.from_pretrained(SMOLLM, weights=kind)
        np.random.seed(0)
        fastseq.add_lora(model, rank=8)
        model.forward(ids[:, :-1], ids[:, 1:])
        model.backward()
        gradient = np.concatenate([grad.ravel() for grad in model.trainable().grads])
        gradients.append(gradient / np.linalg.norm(gradient))
    cosine = gradients[0] @ gradients[1]
    print(f"cosine {cosine:.4f}")
    assert cosine > 0.99


def test_minilms_vectors(data_folder, compiled):
    lines = [*fastseq.read_lines(data_folder / "multi30k" / "val.en")[:200], "", "吾輩は猫である", "a " * 600]
    exact, rounded = (
        fastseq.Embedder.load(from_hub(MINILM), weights=kind).embed(lines) for kind in ("float32", "int8")
    )
    print(f"least cosine {(exact * rounded).sum(axis=1).min():.4f}")
    assert (exact * rounded).sum(axis=1).min() > 0.99
