"""`classify --labels`. Where `transformers` is installed, its pipeline gives the same probabilities."""

import numpy as np
import pytest

import fastseq as fs
from tests.helpers import assert_close, lively

TEXTS = ["the cat sat on the mat", "a dog", "pet"]
LABELS = ["cat", "a dog", "mat"]
SIZES = {"d_model": 16, "n_heads": 2, "n_layers": 1, "d_ff": 24, "max_len": 16, "n_classes": 3}
MODELS = {
    "bert": lambda V: fs.Bert(V, head="sequence", **SIZES),
    "bart": lambda V: fs.BartClassifier(V, start_id=1, end_id=1, pad_id=2, **SIZES),
}


@pytest.fixture(params=MODELS)
def nli(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = fs.Tokenizer.train([*TEXTS, "This example is a cat."], "word")
    model = lively(MODELS[request.param](len(tokenizer)))
    model.labels = ["CONTRADICTION", "ENTAILMENT", "neutral"]
    fs.Classifier(model, tokenizer).save("nli")
    return fs.Classifier.load("nli")


def logits_of(nli, text, template="This example is {}."):
    ids, mask, types = nli.tokenizer.encode_padded([text] * len(LABELS), [template.format(x) for x in LABELS])
    return nli.model.predict(ids, mask, types).astype(np.float64)


def test_labels_compete_by_their_entailment_or_are_judged_alone(nli, compiled):
    logits = np.stack([logits_of(nli, text) for text in TEXTS])
    exps = np.exp(logits)
    found = fs.ZeroShotClassifier.load("nli", labels=LABELS).probabilities(TEXTS)
    assert_close(found, exps[..., 1] / exps[..., 1].sum(axis=1, keepdims=True))
    alone = exps[..., 1] / exps[..., :2].sum(axis=2)
    assert_close(fs.ZeroShotClassifier.load("nli", labels=LABELS, multi_label=True).probabilities(TEXTS), alone)
    assert_close(fs.ZeroShotClassifier.load("nli", labels=LABELS[:1]).probabilities(TEXTS), alone[:, :1])


def test_only_the_text_is_truncated(nli, compiled):
    classifier = fs.ZeroShotClassifier.load(
        "nli", labels=["cat", "mat"], template="a pet sat on the mat the cat is a {}"
    )
    with pytest.warns(fs.TextWarning, match="^1 text truncated to 16"):
        assert_close(classifier.probabilities(["a dog " * 9]), classifier.probabilities(["a dog"]))


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_pipeline_of_transformers_agrees(nli, multi_label, recwarn, compiled):
    pipeline = pytest.importorskip("transformers").pipeline("zero-shot-classification", "nli")
    texts = [*TEXTS, "the cat sat " * 9]
    ranked = fs.ZeroShotClassifier.load("nli", labels=LABELS, multi_label=multi_label).rank(texts, 3)
    for ours, theirs in zip(ranked, pipeline(texts, LABELS, multi_label=multi_label), strict=True):
        assert dict(ours) == pytest.approx(dict(zip(theirs["labels"], theirs["scores"], strict=True)), abs=1e-5)


def test_the_command_prints_the_labels_and_evaluate_counts_them(nli, command, compiled):
    classifier = fs.ZeroShotClassifier.load("nli", labels=["cat", "mat"], template="{}")
    (best,) = classifier.classify(["a dog"])
    status, output, _ = command("classify nli --labels cat,mat, --template {}", b"a dog\n\n")
    assert (status, output) == (0, f"{best.label}\t{best.probability:.4f}\n\n")
    assert classifier.evaluate([{"text": "a dog", "label": x} for x in ("cat", "mat")]).accuracy == 0.5


def test_what_cannot_work_is_refused(nli, refusal):
    assert "different names" in refusal("classify nli --labels cat,cat")
    assert "one or more" in refusal("classify nli --labels ,")
    assert "has no {}" in refusal("classify nli --labels cat --template cat")
    assert "go with --labels" in refusal("classify nli --multi-label")
    with pytest.raises(ValueError, match="no room"):
        fs.ZeroShotClassifier(nli.model, nli.tokenizer, ["cat " * 20]).classify(["a dog"])
    with pytest.raises(ValueError, match="cannot store zero-shot labels"):
        fs.ZeroShotClassifier(nli.model, nli.tokenizer, LABELS).save("out")
    nli.model.labels = ["a", "b", "c"]
    with pytest.raises(ValueError, match="no class named 'entailment'"):
        fs.ZeroShotClassifier(nli.model, nli.tokenizer, LABELS)
