"""Real checkpoints. The comparisons with `transformers` need it installed; the recorded ones need only the models."""

import numpy as np
import pytest

import fastseq
from fastseq import Bert, TextGenerator, Tokenizer
from tests.helpers import DISTILGPT2, MINILM, SMOLLM, from_hub, slow
from tests.tokenizer.tokenizer_cases import ours, theirs

LINES = ["The quick brown fox jumps over the lazy dog, twice a day.", "Naïve café!", "吾輩は猫である。 Hello"]
ROBERTA = "FacebookAI/roberta-base"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
BART = "facebook/bart-large-cnn"
BART_NLI = "facebook/bart-large-mnli"
PROMPT = "The history of the city begins with"


def assert_relative(actual, expected, tolerance=1e-4):
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    print(f"off by {error:.1e} of the largest")
    assert error <= tolerance


def test_distilgpt2_writes_the_recorded_greedy_text(compiled):
    assert (
        TextGenerator.load(from_hub(DISTILGPT2)).generate(PROMPT, 12, temperature=0)
        == " the arrival of the first settlers in the area. The first"
    )


def test_distilgpt2_adds_no_mark_and_reads_one_on_request():
    tokenizer = Tokenizer.from_pretrained(from_hub(DISTILGPT2))
    assert tokenizer.encode_padded(["Hello world"])[0].tolist() == [[15496, 995]]
    assert len(tokenizer.encode("<|endoftext|>")) == 7 and tokenizer.encode("<|endoftext|>", special=True) == [50256]


def test_minilm_gives_the_recorded_hidden_states(compiled):
    hs = Bert.from_pretrained(from_hub(MINILM)).encode(*Tokenizer.from_pretrained(MINILM).encode_padded(LINES))
    assert_relative(hs[1, 2, :4], np.array([0.217514, 0.140721, -0.450563, 0.108633]))


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def next_token_loss(logits, labels):
    """In float64. Over 50,000 words, PyTorch's float32 softmax alone puts its gradients up to 2e-4 off."""
    from torch.nn.functional import cross_entropy

    return cross_entropy(logits[:, :-1].double().flatten(0, 1), labels[:, 1:].flatten())


def assert_same_gradients(model, other):
    views = model.checkpoint_views(model.named_grads())
    assert len(views) == sum(x.grad is not None for x in other.parameters())
    others = {name: x.grad.numpy() for name, x in other.named_parameters(remove_duplicate=False) if name in views}
    assert_relative(*(np.concatenate([grads[name].ravel() for name in views]) for grads in (views, others)))


@pytest.mark.parametrize("name", [DISTILGPT2, pytest.param("openai-community/gpt2", marks=slow)])
def test_gpt2_matches_transformers(name, transformers, compiled):
    generator = TextGenerator.load(from_hub(name))
    other, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    tokenizer.pad_token = tokenizer.eos_token
    batch, model = tokenizer(LINES, padding=True, return_tensors="pt"), generator.model
    ids, real = batch.input_ids.numpy(), batch.attention_mask.numpy() == 1
    assert generator.tokenizer.encode_batch(LINES) == tokenizer(LINES).input_ids

    out = other.eval()(**batch)
    loss = next_token_loss(out.logits, batch.input_ids.masked_fill(batch.attention_mask == 0, -100))
    loss.backward()
    assert_relative(model.predict(ids, real.sum(axis=1))[real], out.logits.detach().numpy()[real])
    assert_relative(model.forward(ids[:, :-1], ids[:, 1:], False, real.sum(axis=1) - 1), loss.item())
    model.backward()
    assert_same_gradients(model, other)

    prompts = [PROMPT, "Hello", "def main():\n"]
    for penalty in 1.0, 1.3:
        texts = generator.generate_batch(prompts, 40, temperature=0, repetition_penalty=penalty)
        for prompt, text in zip(prompts, texts, strict=True):
            inputs = tokenizer(prompt, return_tensors="pt")
            (found,) = other.generate(**inputs, max_new_tokens=40, do_sample=False, repetition_penalty=penalty)
            assert prompt + text == tokenizer.decode(found, skip_special_tokens=True)


def test_minilm_matches_transformers(transformers, compiled):
    import torch

    model, other = Bert.from_pretrained(from_hub(MINILM)), transformers.AutoModel.from_pretrained(MINILM).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(LINES, LINES[::-1], padding=True, truncation=True, max_length=22, return_tensors="pt")
    _, real, _ = inputs = Tokenizer.from_pretrained(MINILM).encode_padded(LINES, LINES[::-1], 22)
    for own, key in zip(inputs, ("input_ids", "attention_mask", "token_type_ids"), strict=True):
        assert np.array_equal(own, batch[key])

    hs = other(**batch).last_hidden_state
    assert not real.all()
    assert_relative(model.encode(*inputs)[real], hs.detach().numpy()[real])
    dhs = np.random.randn(*hs.shape).astype(np.float32) * real[..., None]
    hs.backward(torch.from_numpy(dhs))
    model.encode_backward(dhs)
    assert_same_gradients(model, other)


@slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-uncased", "MaskedLM"),
        ("dslim/bert-base-NER", "TokenClassification"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "SequenceClassification"),
        (ROBERTA, "MaskedLM"),
        (XLM_ROBERTA, "MaskedLM"),
        (SST2, "SequenceClassification"),
    ],
)
def test_other_encoders_match_transformers_and_go_back_out(name, kind, transformers, tmp_path, compiled):
    import torch

    model = fastseq.from_pretrained(from_hub(name))
    auto = getattr(transformers, f"AutoModelFor{kind}")
    other = auto.from_pretrained(name).eval()
    batch = transformers.AutoTokenizer.from_pretrained(name)(LINES, padding=True, return_tensors="pt")
    ids, mask, types = Tokenizer.from_pretrained(name).encode_padded(LINES)
    assert np.array_equal(ids, batch.input_ids)
    real = slice(None) if model.head == "sequence" else mask
    scores = model.predict(ids, mask, types)[real]
    assert_relative(scores, other(**batch).logits.detach().numpy()[real])

    if other.config.num_labels > 1:
        labels = np.array([0, 1, 0]) if model.head == "sequence" else np.where(mask, ids % 2, -100)
        other(**batch, labels=torch.from_numpy(labels)).loss.backward()
        model.forward(ids, np.maximum(labels, -1), mask, types, train_flg=False)
        model.backward()
        assert_same_gradients(model, other)

    model.save_pretrained(tmp_path)
    again, report = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert model.head == "masked" or again.config.id2label == other.config.id2label
    assert_relative(scores, again(**batch).logits.detach().numpy()[real])


def test_smollm_matches_transformers_and_goes_back_out(transformers, tmp_path, compiled):
    import torch

    generator = TextGenerator.load(from_hub(SMOLLM))
    model = generator.model
    other = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).eval()
    chat = [{"role": "user", "content": "Explain how a rainbow forms, in detail."}]
    batch = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    prompt = generator.tokenizer.encode_chat(chat, add_generation_prompt=True)
    (drawn,) = fastseq.sample(model, [prompt], 64, temperature=0, **model.generation)
    ids = other.generate(**batch, max_new_tokens=64, do_sample=False)
    assert len(drawn) == 64 and [prompt + drawn] == ids.tolist()

    other.get_input_embeddings().padding_idx = None  # it is the end mark, whose row would not get its gradient
    out = other(ids)
    loss = next_token_loss(out.logits, ids)
    loss.backward()
    scores = model.predict(ids.numpy())
    assert_relative(scores, out.logits.detach().numpy())
    assert_relative(model.forward(ids.numpy()[:, :-1], ids.numpy()[:, 1:]), loss.item())
    model.backward()
    assert_same_gradients(model, other)

    generator.save_pretrained(tmp_path)
    again, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_relative(scores, again(ids).logits.detach().numpy())
    assert theirs(transformers.AutoTokenizer.from_pretrained(tmp_path)) == ours(generator.tokenizer)


@pytest.mark.parametrize(
    "name",
    [
        *(DISTILGPT2, MINILM, SMOLLM),
        *(pytest.param(x, marks=slow) for x in (ROBERTA, XLM_ROBERTA, SST2, MULTILINGUAL, MPNET, MODERNBERT, BART_NLI)),
    ],
)
def test_tokenizers_match_transformers(name, transformers):
    tokenizer = Tokenizer.from_pretrained(from_hub(name, "config.json"))
    assert ours(tokenizer) == theirs(transformers.AutoTokenizer.from_pretrained(name))
    assert tokenizer.end_id not in tokenizer.encode("a</s> [SEP] <|im_end|> <|endoftext|>")


@slow
def test_a_published_tagger_and_a_published_reranker_run_as_they_are(compiled):
    """The numbers are those of the pipeline of transformers, and of sentence-transformers."""
    (spans,) = fastseq.Tagger.load(from_hub("dslim/bert-base-NER")).tag(["Ada Lovelace lived in London."])
    assert [span[:4] for span in spans] == [("PER", "Ada Lovelace", 0, 12), ("LOC", "London", 22, 28)]
    assert [span.probability for span in spans] == pytest.approx([0.9995, 0.9995], abs=1e-4)
    reranker = fastseq.Classifier.load(from_hub("cross-encoder/ms-marco-MiniLM-L6-v2"))
    best, worst = reranker.rerank("Who wrote Hamlet?", ["Paris is in France.", "Shakespeare wrote Hamlet."])
    assert [*best, *worst] == pytest.approx([1, 9.594485, 0, -11.042178], abs=1e-4)


ARTICLE = (
    "Scientists have discovered a new species of frog in the cloud forests of Ecuador. The tiny amphibian, which is "
    "less than two centimetres long, has translucent skin on its belly through which its heart can be seen. "
    "Researchers say it is already threatened by mining and cattle farming. The team spent four years comparing its "
    "DNA and its calls with those of related frogs before publishing the finding on Monday."
)


@slow
@pytest.mark.parametrize("name", [MPNET, MODERNBERT, BART_NLI])
def test_the_newer_encoders_match_transformers_and_go_back_out(name, transformers, tmp_path, compiled):
    model = fastseq.from_pretrained(from_hub(name))
    kind = {"none": "", "masked": "ForMaskedLM", "sequence": "ForSequenceClassification"}[model.head]
    lines = [*LINES, ARTICLE * 3]  # longer than a window, and than the distances that MPNet tells apart
    ids, mask, _ = Tokenizer.from_pretrained(name).encode_padded(lines)
    batch = transformers.AutoTokenizer.from_pretrained(name)(lines, padding=True, return_tensors="pt")
    assert np.array_equal(ids, batch.input_ids)
    real = slice(None) if model.head == "sequence" else mask
    with fastseq.no_backward():
        outputs = (model.encode if model.head == "none" else model.predict)(ids, mask)[real]
    model.save_pretrained(tmp_path)
    for folder in name, tmp_path:
        other = getattr(transformers, f"AutoModel{kind}").from_pretrained(folder).requires_grad_(False)
        other = other.double() if name == MODERNBERT else other  # whose float32 results are further off than ours
        assert_relative(outputs, other(**batch)[0].numpy()[real])


@slow
def test_bart_writes_the_summary_that_transformers_does(transformers, compiled):
    translator = fastseq.Translator.load(from_hub(BART))
    other = transformers.AutoModelForSeq2SeqLM.from_pretrained(BART).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BART)
    batch = tokenizer(ARTICLE, return_tensors="pt")
    ids = other.generate(**batch)
    assert translator.translate([ARTICLE]) == tokenizer.batch_decode(ids, skip_special_tokens=True)
    logits = translator.model.predict(batch.input_ids.numpy(), ids.numpy())
    assert_relative(logits, other(**batch, decoder_input_ids=ids).logits.numpy())


@slow
def test_bart_classifies_without_training(compiled):
    """The numbers are those of the pipeline of transformers."""
    classifier = fastseq.ZeroShotClassifier.load(from_hub(BART_NLI), labels=["travel", "cooking", "biology"])
    (found,) = classifier.probabilities(["one day I will see the world"])
    assert found == pytest.approx([0.994424, 0.002863, 0.002714], abs=1e-5)
