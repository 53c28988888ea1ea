"""Real checkpoints. The comparisons with `transformers` need it installed; the recorded ones need only the models."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from fastseq import Bert, TextGenerator, Tokenizer
from tests.helpers import DISTILGPT2, MINILM, from_hub, slow

LINES = ["The quick brown fox jumps over the lazy dog, twice a day.", "Naïve café!", "吾輩は猫である。 Hello"]
PROMPT = "The history of the city begins with"


def assert_relative(actual, expected, tolerance=1e-4):
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def test_distilgpt2_writes_the_recorded_greedy_text(compiled):
    assert (
        TextGenerator.load(from_hub(DISTILGPT2)).generate(PROMPT, 12, temperature=0)
        == " the arrival of the first settlers in the area. The first"
    )


def test_minilm_gives_the_recorded_hidden_states(compiled):
    hs = Bert.from_pretrained(from_hub(MINILM)).encode(*Tokenizer.from_pretrained(MINILM).encode_padded(LINES))
    assert_relative(hs[1, 2, :4], np.array([0.217514, 0.140721, -0.450563, 0.108633]))


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def assert_same_gradients(model, other, folder, **options):
    """Their gradients are saved as a checkpoint and loaded, which puts them in the order of ours."""
    other.config.save_pretrained(folder)
    grads = {name: 0 * x.detach() if x.grad is None else x.grad for name, x in other.named_parameters()}
    save_file({name: x.contiguous().numpy() for name, x in grads.items()}, folder / "model.safetensors")
    expected = type(model).from_pretrained(folder, **options).params
    assert_relative(*(np.concatenate([x.ravel() for x in arrays]) for arrays in (model.grads, expected)))


@pytest.mark.parametrize("name", [DISTILGPT2, pytest.param("openai-community/gpt2", marks=slow)])
def test_gpt2_matches_transformers(name, transformers, tmp_path, compiled):
    generator = TextGenerator.load(from_hub(name))
    other, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    theirs.pad_token = theirs.eos_token
    batch, model = theirs(LINES, padding=True, return_tensors="pt"), generator.model
    ids, real = batch.input_ids.numpy(), batch.attention_mask.numpy() == 1
    assert generator.tokenizer.encode_batch(LINES) == theirs(LINES).input_ids

    out = other.eval()(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100))
    out.loss.backward()
    assert_relative(model.predict(ids, real.sum(axis=1))[real], out.logits.detach().numpy()[real])
    assert_relative(model.forward(ids[:, :-1], ids[:, 1:], False, real.sum(axis=1) - 1), out.loss.item())
    model.backward()
    assert_same_gradients(model, other, tmp_path)

    prompts = [PROMPT, "Hello", "def main():\n"]
    for penalty in 1.0, 1.3:
        texts = generator.generate_batch(prompts, 40, temperature=0, repetition_penalty=penalty)
        for prompt, text in zip(prompts, texts, strict=True):
            inputs = theirs(prompt, return_tensors="pt")
            (found,) = other.generate(**inputs, max_new_tokens=40, do_sample=False, repetition_penalty=penalty)
            assert prompt + text == theirs.decode(found, skip_special_tokens=True)


def test_minilm_matches_transformers(transformers, tmp_path, compiled):
    import torch

    model, other = Bert.from_pretrained(from_hub(MINILM)), transformers.AutoModel.from_pretrained(MINILM).eval()
    theirs = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = theirs(LINES, LINES[::-1], padding=True, truncation=True, max_length=22, return_tensors="pt")
    _, real, _ = inputs = Tokenizer.from_pretrained(MINILM).encode_padded(LINES, LINES[::-1], 22)
    for ours, key in zip(inputs, ("input_ids", "attention_mask", "token_type_ids"), strict=True):
        assert np.array_equal(ours, batch[key])

    hs = other(**batch).last_hidden_state
    assert not real.all()
    assert_relative(model.encode(*inputs)[real], hs.detach().numpy()[real])
    dhs = np.random.randn(*hs.shape).astype(np.float32) * real[..., None]
    hs.backward(torch.from_numpy(dhs))
    model.encode_backward(dhs)
    assert_same_gradients(model, other, tmp_path)


@slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-uncased", "MaskedLM"),
        ("dslim/bert-base-NER", "TokenClassification"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "SequenceClassification"),
    ],
)
def test_other_bert_checkpoints_match_transformers(name, kind, transformers, compiled):
    model, other = (
        Bert.from_pretrained(from_hub(name)),
        getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name),
    )
    batch = transformers.AutoTokenizer.from_pretrained(name)(LINES, padding=True, return_tensors="pt")
    ids, mask, types = Tokenizer.from_pretrained(name).encode_padded(LINES)
    assert np.array_equal(ids, batch.input_ids)
    real = slice(None) if model.head == "sequence" else mask
    assert_relative(model.predict(ids, mask, types)[real], other.eval()(**batch).logits.detach().numpy()[real])
