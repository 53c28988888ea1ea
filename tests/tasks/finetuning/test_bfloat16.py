"""A checkpoint that is stored in bfloat16 runs and takes LoRA in that format, with the results of float32."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fastseq as fs
from fastseq.backends.compressed import is_bfloat16
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu import isa, precision
from fastseq.cli import main
from fastseq.weights.lora import lora_layers
from tests.helpers import assert_close, assert_same_bits, lively

XS = np.arange(1, 25).reshape(2, 12)
SHORT = {"training": {"max_steps": 4}}


@pytest.fixture(autouse=True)
def stored_in_bfloat16(workplace):
    for name in "decoder", "encoder":
        path = f"{name}/model.safetensors"
        save_file({key: x.astype(ml_dtypes.bfloat16) for key, x in load_file(path).items()}, path)


def count_halved(model):
    return sum(map(is_bfloat16, model.params))


def with_adapter(weights):
    model = fs.from_pretrained("decoder", weights=weights)
    np.random.seed(1)
    fs.add_lora(model, rank=2)
    for layer in lora_layers(model).values():
        layer.B[...] = 1e-3 * np.random.randn(*layer.B.shape)  # small enough for bfloat16 to lose it in a merge
    return model


def test_the_values_logits_and_gradients_are_those_of_float32(compiled):
    halved, whole = with_adapter("bfloat16"), with_adapter(None)
    assert (count_halved(halved), count_halved(whole)) == (9, 0)
    assert_same_bits(halved.params, whole.params)
    assert_close(halved.predict(XS), whole.predict(XS))
    for model in halved, whole:
        model.forward(XS, XS + 1)
        model.backward()
    for grad, wanted in zip(halved.trainable().grads, whole.trainable().grads, strict=True):
        assert_close(grad, wanted)


@pytest.mark.parametrize("weights", ["bfloat16", "int8", "float32"])
def test_the_kv_cache_has_16_bits_unless_the_weights_are_float32(weights, compiled):
    model = fs.from_pretrained("decoder", weights=weights)
    xs = np.random.randint(0, 50, (2, 200))
    decoding = model.start_decoding(xs[:, :0])
    logits = [decoding.step(xs[:, start:end]) for start, end in [(0, 20), (20, 21), (21, 199), (199, 200)]]
    expected = model.predict(xs)[:, [19, 20, 198, 199]]
    assert_close(np.stack(logits, axis=1), expected, {"float32": 1e-5, "bfloat16": 1e-2, "int8": 5e-2}[weights])
    assert {buffer.dtype.name for buffer in decoding.cache.buffers.values()} == {
        "float32" if weights == "float32" else "uint32"
    }


def test_only_a_checkpoint_in_bfloat16_stays_so_by_default():
    assert count_halved(fs.TextGenerator.load("decoder")._model) == 9
    assert count_halved(fs.TextGenerator.load("decoder", weights="float32")._model) == 0
    assert count_halved(fs.TextGenerator.load("decoder", weights="bfloat16").model) == 9
    fs.TextGenerator.load("decoder").save("wide")
    assert count_halved(fs.TextGenerator.load("wide")._model) == 0
    texts = ["the cat", "on the mat"]
    assert_close(fs.Embedder.load("encoder").embed(texts), fs.Embedder.load("encoder", weights="float32").embed(texts))


@pytest.mark.parametrize("folder", ["decoder", "adapter"])
def test_the_model_of_a_task_is_the_trainable_one_of_float32(folder):
    fs.save_adapter(with_adapter("bfloat16"), "adapter")
    generator = fs.TextGenerator.load(folder)
    expected = fs.from_pretrained(folder)
    assert count_halved(generator._model) == 9
    assert_close(generator._model.predict(XS), expected.predict(XS))
    assert_same_bits(generator.model.trainable().params, expected.params)


def test_a_task_that_was_asked_for_bfloat16_saves_with_its_adapter_merged():
    fs.save_adapter(with_adapter(None), "adapter")
    fs.TextGenerator.load("adapter", weights="bfloat16").save("merged")
    assert_same_bits(fs.from_pretrained("merged").params, fs.from_pretrained("adapter").params)


def test_threads_that_read_the_model_of_a_task_merge_its_adapter_once(eager_threads):
    fs.save_adapter(with_adapter(None), "adapter")
    generator = fs.TextGenerator.load("adapter")
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: generator.model, range(4)))
    assert_same_bits(models[0].params, fs.from_pretrained("adapter").params)


def test_unfreezing_a_matrix_lets_it_train():
    model = fs.from_pretrained("decoder", weights="bfloat16")
    expected = fs.from_pretrained("decoder")
    model.unfreeze("table")
    assert count_halved(model) == 8
    for each in model, expected:
        each.forward(XS, XS + 1)
        each.backward()
    assert_close(model.table.grads[0], expected.table.grads[0])


def test_an_adapter_that_grew_the_vocabulary_opens():
    untied = fs.Llama(50, d_model=16, n_heads=2, n_layers=1, d_ff=32, tied=False)
    untied.save_pretrained("untied")
    model = fs.from_pretrained("untied")
    model.grow_vocabulary(53)
    fs.add_lora(model)
    fs.save_adapter(model, "adapter")
    assert_close(fs.from_pretrained("adapter").predict(XS + 28), model.predict(XS + 28))


def test_saving_merging_and_quantising_lose_nothing():
    model = fs.from_pretrained("decoder", weights="bfloat16")
    expected = fs.from_pretrained("decoder")
    model.save_pretrained("copy")
    assert_same_bits(fs.from_pretrained("copy").params, expected.params)
    lively(expected).save_params("changed.safetensors")
    model.load_params("changed.safetensors")
    assert_same_bits(model.params, expected.params)

    for change in fs.merge_lora, lambda model: fs.quantize(model, "int4"):
        halved, whole = with_adapter("bfloat16"), with_adapter(None)
        change(halved)
        change(whole)
        assert_same_bits(halved.params, whole.params)


@pytest.mark.parametrize(("base", "data"), [("decoder", "chats.jsonl"), ("encoder", "tickets.csv")])
def test_lora_trains_over_bfloat16_as_over_float32(base, data):
    halved = fs.finetune(base, data, "halved", method="lora", settings=SHORT, progress=False)
    in_floats = SHORT | {"model": {"weights": "float32"}}
    whole = fs.finetune(base, data, "whole", method="lora", settings=in_floats, progress=False)
    assert count_halved(halved._model) and not count_halved(whole._model)
    expected = whole.model.predict(XS)
    assert_close(fs.from_pretrained("halved").predict(XS), expected, 1e-3)
    assert_close(halved.model.predict(XS), expected, 1e-3)
    assert not lora_layers(halved.model)
    main(["finetune", base, "--train", data, "--out", "halved", "--resume", "--max-steps=6", "--weights=float32"])
    assert np.abs(fs.from_pretrained("halved").predict(XS) - expected).max() > 0


def test_full_fine_tuning_trains_every_weight():
    task = fs.finetune("decoder", "chats.jsonl", "full", method="full", settings=SHORT, progress=False)
    for param, before in zip(task.model.params, fs.from_pretrained("decoder").params, strict=True):
        assert (param != before).any()
    with pytest.raises(ValueError, match="bfloat16 weights cannot train"):
        fs.finetune("decoder", "chats.jsonl", "other", method="full", settings={"model": {"weights": "bfloat16"}})


def test_bfloat16_weights_on_a_gpu_are_refused_before_training():
    with pytest.raises(ValueError, match="bfloat16 weights run only on the CPU"):
        fs.finetune("decoder", "chats.jsonl", "tuned", settings={"model": {"weights": "bfloat16"}}, device="cuda")
    fs.finetune("decoder", "chats.jsonl", "tuned", settings=SHORT | {"model": {"weights": "bfloat16"}}, progress=False)
    with pytest.raises(ValueError, match="bfloat16 weights run only on the CPU; resume on the CPU"):
        fs.finetune("decoder", "chats.jsonl", "tuned", resume=True, device="cuda")


@pytest.mark.parametrize(("method", "status"), [("lora", 0), ("full", 1)])
def test_a_resumed_run_may_name_the_format_that_it_had_by_default(method, status):
    fs.finetune("decoder", "chats.jsonl", "tuned", method=method, settings=SHORT, progress=False)
    assert (
        main(["finetune", "decoder", "--train=chats.jsonl", "--out=tuned", "--resume", "--weights=bfloat16"]) == status
    )


def test_a_command_refuses_a_model_of_another_kind_without_its_weights(capsys):
    Path("decoder/model.safetensors").unlink()
    assert main(["transcribe", "decoder", "chats.jsonl"]) != 0
    assert "is a language model" in capsys.readouterr().err


@pytest.fixture
def precisions(monkeypatch):
    """The precisions in which the models ran, on kernels that can imitate bfloat16 anywhere."""
    isa.select("scalar")
    monkeypatch.setattr(precision, "has_bf16", kernels.has_bf16)
    seen, usual = set(), kernels.add_norm_forward

    def noting(*arguments, **options):
        seen.add(fs.get_precision())
        return usual(*arguments, **options)

    monkeypatch.setattr(kernels, "add_norm_forward", noting)
    return seen


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("generate decoder --prompt the", "bf16"),
        ("generate decoder --prompt the --precision float32", "float32"),
        ("generate decoder --prompt the --weights float32", "float32"),
        ("generate wide --prompt the", "float32"),
        ("finetune wide --train chats.jsonl --out tuned --max-steps 1", "bf16"),
        ("finetune wide --train chats.jsonl --out tuned --max-steps 1 --precision float32", "float32"),
    ],
)
def test_the_commands_train_and_run_a_bfloat16_checkpoint_in_mixed_precision(precisions, line, expected):
    fs.TextGenerator.load("decoder").save("wide")
    precisions.clear()
    assert main(line.split()) == 0
    assert precisions == {expected}
    assert fs.get_precision() == "float32"


def test_python_stays_in_float32_and_a_command_resumes_its_run_so(precisions):
    fs.finetune("decoder", "chats.jsonl", out="tuned", settings=SHORT, progress=False)
    line = "finetune decoder --train chats.jsonl --out tuned --max-steps 6 --resume"
    assert main(line.split()) == 0
    assert precisions == {"float32"}
