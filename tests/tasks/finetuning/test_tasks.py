"""Each task of `finetune`: it is seen from the examples, it learns, and its result is used, measured and resumed."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

import fastseq as fs
from fastseq.data.labelled import labels_of
from fastseq.data.preferences import sides_of
from fastseq.data.records import Record, read_records
from fastseq.data.tags import spans_of
from fastseq.tasks.classification.scores import CorrelationScore, MultiLabelScore
from fastseq.tasks.retrieval import label_score, pair_score
from fastseq.training.loop import Run
from tests.helpers import assert_close, assert_same_bits
from tests.tasks.finetuning.conftest import TICKETS, chat, write_rows

SYSTEM = [{"role": "system", "content": "s"}]
WORDS = "cat", "world", "It"
STARTS = "the", "on", "the the", "on the"
PAIRS = [(f"{start} {a}", b) for start in STARTS for a in WORDS for b in WORDS]
PREFERENCES = [
    {"prompt": chat(f"{start} {word}"), "chosen": "mat", "rejected": "Hello"} for start in STARTS for word in WORDS
]
ROWS = {
    "preference": PREFERENCES,
    "classification": [{"text": a, "text_pair": b, "label": b} for a, b in PAIRS],
    "regression": [{"sentence1": a, "sentence2": b, "score": 1000.5 + 100 * WORDS.index(b)} for a, b in PAIRS],
    "multi-label": [{"text": f"{a} {b}", "labels": [x for x in WORDS[:2] if x in a + b]} for a, b in PAIRS],
    "tagging": [
        {"tokens": [*a.split(), b], "ner_tags": ["B-pet" if x == "cat" else "O" for x in [*a.split(), b]]}
        for a, b in PAIRS
    ],
    "embedding": [
        {"anchor": f"{start} {word}", "positive": other, "negative": "on"}
        for start in STARTS
        for word, other in zip(WORDS, ("mat", "Hello", "the"), strict=True)
    ],
}


def training(task, options="", model=None):
    write_rows("rows.jsonl", ROWS[task])
    return f"finetune {model or ('decoder' if task == 'preference' else 'encoder')} --train rows.jsonl {options}"


def tune(command, task, options="--lr 0.003 --valid rows.jsonl"):
    status, _, messages = command(training(task, f"--out tuned {options}"))
    assert status == 0 and f"the task is {task}" in messages, messages
    return messages


def test_preferences_are_learned_against_the_base(command, compiled):
    messages = tune(command, "preference", "--lr 0.003")
    assert "[[mat<|im_end|>]]\nand the answer that it learns to avoid:\n[[Hello<|im_end|>]]" in messages
    assert "pairs/s" in messages and "preference accuracy 1" in messages
    assert "preference accuracy 100.00% against the reference" in command("evaluate tuned --test rows.jsonl")[1]
    assert "preference accuracy 0.00%" in command("evaluate decoder --reference tuned --test rows.jsonl")[1]
    assert fs.TextGenerator.load("tuned").evaluate_preferences(PREFERENCES).accuracy is None


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_loss_of_dpo_compares_each_answer_with_the_untrained_model(method, compiled):
    rows = [{"prompt": "the cat", "chosen": " on the mat", "rejected": " world"}, {"prompt": "It", "chosen": " on"}]
    rows[1]["rejected"] = " on the"
    settings = {"training": {"max_steps": 3, "checkpoint_every": 9}, "model": {"beta": 0.3}, "optimizer": {"lr": 1e-3}}
    tuned = fs.finetune("decoder", rows, "tuned", valid=rows, method=method, settings=settings, progress=False)

    def margin(model, row):
        totals = []
        for side in "chosen", "rejected":
            prompt = tuned.tokenizer._prompt_prefix_ids() + tuned.tokenizer.encode(row["prompt"])
            ids = [*prompt, *tuned.tokenizer.encode(row[side]), tuned.tokenizer.end_id]
            log_p = np.log(fs.softmax(model.predict([ids[:-1]])[0].astype(np.float64)))
            totals.append(log_p[np.arange(len(ids) - 1), ids[1:]][len(prompt) - 1 :].sum())
        return totals[0] - totals[1]

    gains = np.array([margin(tuned.model, row) - margin(fs.from_pretrained("decoder"), row) for row in rows])
    final = json.loads(Path("tuned/log.jsonl").read_text().splitlines()[-1])["final_loss"]
    assert final < 0.65 and final == pytest.approx(np.log1p(np.exp(-0.3 * gains)).mean(), abs=1e-4)


def test_pairs_are_classified_by_both_texts(command, refusal, compiled):
    assert "examples/s" in tune(command, "classification")
    assert [line.split("\t")[0] for line in command("classify tuned", b"the cat\tIt\n\non It\tcat")[1].split("\n")] == [
        "It",
        "",
        "cat",
        "",
    ]
    classifier = fs.Classifier.load("tuned")
    logits = classifier.model.predict(*classifier.tokenizer.encode_padded(["the cat on the mat"], ["It It"], 7))
    classifier.max_length = 7
    with pytest.warns(fs.TextWarning, match="1 text truncated to 7 tokens"):
        assert_close(classifier.probabilities(["the cat on the mat"], ["It It"]), fs.softmax(logits))
    assert "line 1 of the input must be a pair" in refusal("classify tuned", b"the cat")
    assert "reads pairs" in refusal("evaluate tuned --test tickets.csv")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_regression_learns_numbers_of_any_scale(method, command, compiled):
    tune(command, "regression", f"--lr 0.003 --max-steps 300 --valid rows.jsonl --method {method}")
    assert command("export tuned --out merged")[0] == 0
    assert "Identity" in Path("merged/config.json").read_text()
    for name in "tuned", "merged":
        label, value = command(f"classify {name}", b"the cat\tIt")[1].split()
        assert label == "score" and 1130 < float(value) < 1230  # the mean is 1100.5
        assert fs.Classifier.load(name).evaluate("rows.jsonl").pearson > 0.95


def test_the_unit_of_the_labels_changes_nothing_but_the_unit_of_the_result(compiled):
    found = []
    for unit in 1, 2**-20:
        rows = [row | {"score": row["score"] * unit} for row in ROWS["regression"]]
        tuned = fs.finetune("encoder", rows, f"{unit}", settings={"training": {"max_steps": 9}}, progress=False)
        found.append(tuned.probabilities(STARTS, STARTS) / unit)
        assert_close(fs.Classifier.load(f"{unit}").probabilities(STARTS, STARTS) / unit, found[0])
    assert_close(*found)


@pytest.mark.parametrize("task", ["regression", "multi-label"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_training_further_starts_from_the_head_that_was_trained(task, method, command, compiled):
    tune(command, task, "--method lora --lr 0.01 --max-steps 9")
    assert command("export tuned --out merged")[0] == 0
    inputs = [STARTS] * (2 if task == "regression" else 1)
    for start in "tuned", "merged":
        assert command(training(task, f"--method {method} --lr 1e-9 --max-steps 1 --out {start}2", start))[0] == 0
        assert_close(*(fs.Classifier.load(name).probabilities(*inputs) for name in (f"{start}2", "tuned")), 1e-4)


@pytest.mark.parametrize(
    ("row", "prompt", "chosen"),
    [
        ({"prompt": "a b", "chosen": "a b c d", "rejected": "a b c e"}, "a b", " c d"),
        ({"query": "a", "chosen": "It is b", "rejected": "It is c"}, chat("a"), chat("a", "It is b")[1:]),
        ({"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")}, chat("a"), chat("a", "b")[1:]),
        ({"prompt": SYSTEM, "chosen": chat("a", "b"), "rejected": chat("a", "c")}, SYSTEM, chat("a", "b")),
    ],
)
def test_a_preference_keeps_its_prompt_once(row, prompt, chosen):
    side, _ = sides_of(Record("here", row))
    assert (side.get("prompt"), side.get("completion")) == (prompt, chosen)


def test_dpo_on_an_adapter_is_not_measured_against_the_bare_base(command, compiled):
    assert command("finetune decoder --train chats.jsonl --max-steps 1 --out first")[0] == 0
    assert command(training("preference", "--max-steps 1 --out tuned", "first"))[0] == 0
    _, output, messages = command("evaluate tuned --test rows.jsonl")
    assert "give --reference" in messages and "against the reference" not in output


def test_named_columns_with_a_third_one_are_labelled_pairs(command, compiled):
    write_rows("rows.jsonl", [{"q1": a, "q2": b, "same": int(b in a)} for a, b in PAIRS])
    line = "finetune encoder --train rows.jsonl --text-column q1 --pair-column q2 --max-steps 1 --out tuned"
    assert "the task is classification" in command(line)[2]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.tsv", "0\tthe\tO\n0\tcat\tB-x\n", "first column holds numbers"),
        ("a.bio", "O\tthe\nB-x\tcat\n", "tags come first"),
        ("a.conll", "the B\ncat I\n", "name no kind"),
        ("a.jsonl", '{"text": "a", "labels": [0, 1, 0]}\n{"text": "a", "labels": [0, -1, 0]}', "repeats a number"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(name, text, cause, refusal):
    Path(name).write_text(text)
    assert cause in refusal(f"finetune encoder --train {name} --out out")


def test_cells_and_lines_that_resemble_another_format_are_read_as_meant():
    assert labels_of(Record("here", {"labels": "[a, b]"}), "labels") == ["a", "b"]
    Path("a.jsonl").write_text('{"text": "a", "label": "Retail E-commerce"}\n')
    assert next(read_records("a.jsonl")).get("label") == "Retail E-commerce"


def test_several_labels_are_learned_as_names_or_as_flags(command, compiled):
    tune(command, "multi-label", "--lr 0.003 --max-steps 300 --valid rows.jsonl")
    lines = command("classify tuned", b"the cat world\non It It\non It world")[1].splitlines()
    assert [sorted(line.split("\t")[::2]) for line in lines] == [["cat", "world"], [""], ["world"]]
    assert "micro F1 100.00%" in command("evaluate tuned --test rows.jsonl")[1]
    flags = [
        {"text": row["text"], "labels": [int(x in row["labels"]) for x in WORDS[:2]]} for row in ROWS["multi-label"]
    ]
    assert fs.Classifier.load("tuned").evaluate(flags).micro_f1 == 1
    settings = {"training": {"max_steps": 1}}
    assert fs.finetune("encoder", flags, "flags", settings=settings, progress=False).labels == ["LABEL_0", "LABEL_1"]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_reranker_keeps_its_head_and_the_scale_of_its_scores(method, command, refusal, compiled):
    model = fs.from_pretrained("encoder", n_classes=1)
    tokenizer = fs.Tokenizer.from_pretrained("encoder")
    fs.Classifier(model, tokenizer).save("ranker")
    logits = model.predict(*tokenizer.encode_padded(["on"] * 3, list(WORDS)))
    assert_close(fs.Classifier.load("ranker").probabilities(["on"] * 3, WORDS), fs.sigmoid(logits))
    config = json.loads(Path("ranker/config.json").read_bytes())
    Path("ranker/config.json").write_text(json.dumps(config | {"sbert_ce_default_activation_function": "nn.Identity"}))
    assert_close(fs.Classifier.load("ranker").probabilities(["on"] * 3, WORDS), logits)

    write_rows("rows.jsonl", [{"query": a, "passage": b, "label": int(b == "It")} for a, b in PAIRS])
    line = f"finetune ranker --train rows.jsonl --lr 0.003 --method {method} --out tuned"
    assert "the task is reranking" in command(line)[2]
    number, score, text = command("classify tuned --query on --top 1", b"cat\n\nIt\nworld")[1].split()
    assert (number, text) == ("3", "It") and float(score) > 1
    assert "to replace its head, give --task embedding" in refusal(training("embedding", "--out other", "ranker"))


def test_a_tagger_gives_spans_with_their_places_in_the_text(command, refusal, compiled):
    assert "the [[O]] cat [[B-pet]]" in tune(command, "tagging")
    found = [line.split("\t") for line in command("tag tuned", b"on It\n\n  the   cat cat")[1].splitlines()]
    assert [x[:2] + x[3:] for x in found] == [["3", "pet", "8", "11", "cat"], ["3", "pet", "12", "15", "cat"]]
    assert "span F1 100.00%" in command("evaluate tuned --test rows.jsonl")[1]
    tagger = fs.Tagger.load("tuned")
    assert tagger.tag_words([["on", "\u200b", "cat"], []]) == [["O", "O", "B-pet"], []] and tagger.tag([""]) == [[]]
    tagger.max_length = 2 + len(tagger.tokenizer.encode("the cat"))
    with pytest.warns(fs.TextWarning, match="1 text split into parts"):
        assert [span.start for span in tagger.tag(["the cat " * 50])[0]] == list(range(4, 400, 8))
    assert "no head that labels tokens" in refusal("tag encoder")


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("B-a I-a B-a O I-a I-b", [("a", 0, 2), ("a", 2, 3), ("a", 4, 5), ("b", 5, 6)]),
        ("S-a B-a E-a I-a O U-b L-b", [("a", 0, 1), ("a", 1, 3), ("a", 3, 4), ("b", 5, 6), ("b", 6, 7)]),
        ("PER PER O LOC", [("PER", 0, 2), ("LOC", 3, 4)]),
        ("B_a I_a", [("a", 0, 2)]),
        ("NOUN NOUN", [("NOUN", 0, 1), ("NOUN", 1, 2)]),
    ],
)
def test_every_scheme_of_tags_gives_its_spans(tags, spans):
    assert spans_of(tags.split(), "O" in tags.split()) == spans


@pytest.mark.parametrize("method", ["lora", "full"])
def test_an_embedder_learns_to_find_the_positives(method, command, compiled):
    assert "[[is like]]" in tune(
        command, "embedding", f"--lr 0.005 --max-steps 150 --valid rows.jsonl --method {method}"
    )
    assert fs.Embedder.load("encoder").evaluate("rows.jsonl").recall_at_1 < 0.7
    assert "recall at 1 100.00%" in command("evaluate tuned --test rows.jsonl")[1]
    assert len(json.loads(Path("tuned/modules.json").read_bytes())) == 3
    assert_close(np.linalg.norm(fs.Embedder.load("tuned").embed(["cat"])), 1)


def test_an_embedder_learns_from_labels_on_request(compiled):
    rows = [{"text": f"{a} {b}", "label": b} for a, b in PAIRS]
    settings = {"optimizer": {"lr": 0.003}, "data": {"batch_size": 12}, "training": {"max_steps": 200}}
    tuned = fs.finetune("encoder", rows, "tuned", task="embedding", valid=rows, settings=settings, progress=False)
    assert fs.Embedder.load("encoder").evaluate(rows).recall_at_1 < 0.9 and tuned.evaluate(rows).recall_at_1 == 1


def test_a_few_labelled_texts_train_an_embedder_without_validation(command, compiled):
    write_rows("rows.jsonl", [{"text": f"{start} {word}", "label": word} for start in STARTS for word in WORDS])
    status, _, messages = command("finetune encoder --train rows.jsonl --task embedding --out tuned")
    assert status == 0 and "nothing is validated" in messages


def test_a_new_head_on_a_tuned_embedder_reads_single_texts(command, compiled):
    tune(command, "embedding", "--max-steps 1")
    classifier = fs.Classifier(fs.from_pretrained("tuned", n_classes=2), fs.Tokenizer.from_pretrained("tuned"))
    assert classifier.probabilities(["cat"]).shape == (1, 2)


def test_a_repeated_positive_is_not_a_negative(compiled):
    rows = [{"anchor": start, "positive": "cat"} for start in STARTS]
    fs.finetune("encoder", rows, "tuned", valid=rows, settings={"training": {"max_steps": 1}}, progress=False)
    assert json.loads(Path("tuned/log.jsonl").read_text().splitlines()[0])["loss"] == 0


def test_pairs_that_can_have_no_negative_are_neither_trained_nor_validated(command, compiled):
    write_rows("rows.jsonl", [{"anchor": start, "positive": f"{start} cat"} for start in STARTS])
    assert "no negatives" in command("finetune encoder --train rows.jsonl --batch-size 1 --out tuned")[2]
    assert "nothing is validated" in command("finetune encoder --train rows.jsonl --max-steps 1 --out tuned")[2]


def test_the_measures_give_known_values():
    logits, targets = np.array([[1.0, 1.0], [1.0, -1.0], [-1.0, -1.0]]), np.array([[1, 0], [1, 0], [0, 1]])
    assert MultiLabelScore.of(logits, targets)[1:] == pytest.approx((1 / 3, 2 / 3, 0.5, 3))
    score = CorrelationScore.of(np.array([[1.0], [2], [3], [10]]), np.array([[1.0], [1], [2], [4]]), True)
    assert score == pytest.approx((9.5, 17 / 300**0.5, 0.9**0.5, 4))
    angles = np.radians([0, 10, 25, 90])
    vectors = np.c_[np.cos(angles), np.sin(angles)]
    assert label_score(vectors, "abab") == pytest.approx((0, 1, 1, (1 / 2 + 1 / 3 + 1 / 2 + 1 / 2) / 4, 4, 4))
    assert pair_score(vectors, [[0, 2, 1], [0, 3]]) == (0, 1, 1, 0.5, 2, 3)
    assert label_score(np.ones((4, 2)), "aabb").recall_at_1 == 0


@pytest.mark.parametrize(("task", "method"), [*((task, "full") for task in ROWS), ("preference", "lora")])
def test_every_task_resumes_to_the_same_bits(task, method, command, monkeypatch, compiled):
    line = training(task, f"--method {method} --lr 0.001 --batch-size 8 --max-steps 7 --out")
    assert command(f"{line} whole")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(Run, "call_back", lambda run, _: run.progress.step == 3 and signal.raise_signal(signal.SIGTERM))
        assert command(f"{line} parts")[0] != 0
    assert "resuming after step 3" in command(f"{line} parts --resume")[2]
    assert_same_bits(fs.from_pretrained("parts").params, fs.from_pretrained("whole").params)


def test_an_adapter_is_trained_further_over_its_own_base(command, refusal, compiled):
    assert command("finetune decoder --train chats.jsonl --rank 4 --lr 0.01 --max-steps 5 --out first")[0] == 0
    loss = fs.TextGenerator.load("first").evaluate_rows("chats.jsonl").loss
    line = "finetune first --train chats.jsonl --valid chats.jsonl --max-steps 2"
    messages = command(f"{line} --out second")[2]
    assert float(messages.partition("before training, validation loss ")[2].split()[0]) == pytest.approx(loss, 0.01)
    assert "resuming after step 2" in command(f"{line} --out second --resume --max-steps 4")[2]
    config = json.loads(Path("second/adapter_config.json").read_bytes())
    assert (config["base_model_name_or_path"], config["r"], config["lora_alpha"]) == ("./decoder", 4, 8)
    assert command(f"{line} --method full --out whole")[0] == 0
    for name in "second", "whole":
        assert fs.TextGenerator.load(name).evaluate_rows("chats.jsonl").loss < loss
    assert "the adapter has rank = 4" in refusal(f"{line} --rank 8 --out third")


def test_an_adapter_keeps_its_head(command, refusal, compiled):
    assert command("finetune encoder --train tickets.csv --method lora --lr 0.003 --out first")[0] == 0
    write_rows("some.jsonl", [row for row in TICKETS if row["team"] != "It"])
    assert command("finetune first --train some.jsonl --max-steps 1 --lr 1e-5 --out second")[0] == 0
    assert fs.Classifier.load("second").evaluate(TICKETS).accuracy == 1
    write_rows("other.jsonl", [*TICKETS, {"text": "on", "team": "dog"}])
    assert "does not have the label 'dog'" in refusal("finetune first --train other.jsonl --out third")
    assert "a head for another task" in refusal(training("tagging", "--out third", "first"))


@pytest.mark.parametrize(
    ("line", "row", "cause"),
    [
        ("encoder --task preference", {"text": "a", "label": "b"}, "whose tasks are"),
        ("decoder --task preference", {"messages": chat("a", "e")}, "this example is for the task 'chat'"),
        ("decoder", {"prompt": "a", "chosen": "e"}, "no 'rejected' answer"),
        ("decoder", {"chosen": "a", "rejected": "e"}, "it has no 'prompt'"),
        ("decoder", {"prompt": "a", "chosen": "c", "rejected": "e", "images": ["x"]}, "'images'"),
        ("encoder", {"prompt": "a", "chosen": "c", "rejected": "e"}, "need a language model"),
        ("encoder", {"tokens": ["a", "c"], "ner_tags": [0, 1]}, "--tag-names"),
        ("encoder", {"tokens": ["a", "c"], "ner_tags": ["O"]}, "2 words but 1 tags"),
        ("encoder", {"tokens": ["a", "c"], "ner_tags": ["B-x", "y"]}, "lacks a prefix"),
        ("encoder", {"text": "a", "label": float("nan")}, "no label"),
        ("encoder --task embedding", {"anchor": "a", "positive": "c", "score": 0.1}, "takes every pair as alike"),
        ("encoder --task embedding", {"text": "a", "text_pair": "c", "label": 1}, "needs 'anchor' and 'positive'"),
        ("encoder --tag-names O,B-x", {"tokens": ["a", "c"], "ner_tags": ["O", "B-y"]}, "--tag-names lacks"),
        ("encoder --task reranking", {"text": "a", "text_pair": "c", "label": 3}, "from 0 to 1"),
    ],
)
def test_what_a_task_cannot_learn_is_refused(line, row, cause, refusal):
    write_rows("rows.jsonl", [row] * 3)
    assert cause in refusal(f"finetune {line} --train rows.jsonl --out out")
    assert not Path("out").exists() or not any(Path("out").iterdir())
