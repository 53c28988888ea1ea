"""`finetune`, and the commands on what it writes."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import fastseq
from fastseq import Chat, Classifier, TextGenerator
from fastseq.training.loop import Run
from tests.helpers import FIXTURES, ROOT, assert_close, assert_same_bits
from tests.tasks.finetuning.conftest import TICKETS, write_rows


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_decoder_learns_its_answers_and_goes_out(method, command, compiled):
    status, _, messages = command(f"finetune decoder --train chats.jsonl --out tuned --lr 0.01 --method {method}")
    assert status == 0 and "[[mat<|im_end|>]]" in messages and "weights train" in messages
    assert Path("tuned/adapter_config.json").exists() == (method == "lora") != Path("tuned/model.safetensors").exists()
    assert command("export tuned --out merged")[0] == 0
    scores = {command(f"evaluate {name} --test chats.jsonl")[1] for name in ("tuned", "merged")}
    assert len(scores) == 1 and float(scores.pop().split()[1][:-1]) < 0.5
    for name in "tuned", "merged":
        assert command(f"chat {name}", b"cat\n\n/new\nworld\r\n")[1] == "mat\nHello\n"
    assert fastseq.plot_learning_curves("tuned", "curves.png")


def test_completions_are_generated_and_scored_as_they_were_read(command, compiled):
    generator = fastseq.finetune(
        "decoder", "pairs.jsonl", "tuned", settings={"optimizer": {"lr": 0.01}}, progress=False
    )
    assert generator.generate("cat") == "mat" and command("generate tuned --prompt world")[1] == "worldHello\n"
    assert command("finetune decoder --train pairs.jsonl --chat --max-steps 1 --out chatty")[0] == 0
    assert command("evaluate chatty --test pairs.jsonl") == command("evaluate chatty --test chats.jsonl")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_an_encoder_learns_labels_and_goes_out(method, command, compiled):
    assert command(f"finetune encoder --train tickets.csv --out router --lr 0.003 --method {method}")[0] == 0
    assert command("export router --out merged")[0] == 0
    for name in "router", "merged":
        rows = [line.split("\t") for line in command(f"classify {name} --top 2", b"the cat\n\non It")[1].splitlines()]
        assert [row[0] for row in rows] == ["cat", "", "It"] and float(rows[0][1]) > 0.9 > float(rows[0][3])
        assert (
            "accuracy 100.00%, macro F1 100.00%, over 54 examples" in command(f"evaluate {name} --test tickets.csv")[1]
        )
    classifier = Classifier.load("router")
    assert classifier.labels == ["It", "cat", "world"] and classifier.evaluate(TICKETS).accuracy == 1
    with pytest.raises(ValueError, match=r"rows\[0\]: its label 'dog'"):
        classifier.evaluate([{"text": "a", "label": "dog"}])


def test_macro_f1_counts_each_label_alike():
    model = fastseq.from_pretrained("encoder", n_classes=3)
    score = Classifier(model, fastseq.Tokenizer.from_pretrained("encoder"))._score(
        [(np.log([[0.5, 0.25, 0.25]] * 3 + [[0.25, 0.5, 0.25]]), [0, 0, 1, 1])]
    )
    assert score == pytest.approx((1.25 * np.log(2), 0.75, (0.8 + 2 / 3) / 2, 4))


@pytest.mark.parametrize("job", ["decoder --train chats.jsonl", "encoder --train tickets.csv"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_stopped_run_resumes_to_the_same_bits(job, method, command, refusal, monkeypatch, compiled):
    line = f"finetune {job} --method {method} --max-steps 9 --out"
    assert command(f"{line} whole")[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(Run, "call_back", lambda run, _: run.progress.step == 4 and signal.raise_signal(signal.SIGTERM))
        assert command(f"{line} stopped")[0] == 143
    assert "--resume" in refusal(f"{line} stopped")
    assert "lr = " in refusal(f"{line} stopped --resume --lr 0.5")
    status, _, messages = command(f"{line} stopped --resume --recompute")
    assert status == 0 and "resuming after step 4" in messages
    assert_same_bits(fastseq.from_pretrained("stopped").params, fastseq.from_pretrained("whole").params)


def test_a_run_of_the_first_format_opens_and_resumes(command, monkeypatch, tmp_path, compiled):
    stored = FIXTURES / "finetune_v1"
    out = shutil.copytree(stored / "tuned", tmp_path / "stored")
    record = json.loads((out / "finetune.json").read_bytes())
    record["base"]["name"] = str((stored / "base").resolve())
    (out / "finetune.json").write_text(json.dumps(record))
    monkeypatch.chdir(ROOT)  # from where the adapter names its base
    assert Classifier.load(out).classify(["the cat"])[0].label == "cat"
    line = f"finetune {stored / 'base'} --train {tmp_path / 'tickets.csv'} --out {out} --resume --max-steps 99"
    (out / "chat_template.jinja").write_text("mine")
    assert "chat_template.jinja would be lost" in command(line)[2] and not (out / "fastseq_run.json").exists()
    config = json.loads((out / "tokenizer_config.json").read_bytes())
    (out / "chat_template.jinja").unlink()
    (out / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "edited"}))
    assert "resuming after step 90" in command(line)[2]
    assert Classifier.load(out).tokenizer.chat_template == "edited"


def test_nothing_is_overwritten_or_resumed_by_mistake(command, refusal):
    assert command("finetune decoder --train chats.jsonl --max-steps 1 --out tuned")[0] == 0
    shutil.copytree("decoder", "other")
    mistakes = {
        "finetune decoder --train chats.jsonl --out decoder": "config.json would be lost",
        "finetune decoder --train chats.jsonl --out decoder --resume": "config.json would be lost",
        "finetune decoder --train pairs.jsonl --out tuned --resume": "other data",
        "finetune other --train chats.jsonl --out tuned --resume": "did not start from other",
        "finetune tuned --train chats.jsonl --out tuned": "already",
        "finetune decoder --train chats.jsonl --out new --method full --rank 4": "rank is for",
        "finetune decoder --train chats.jsonl --out new --max-length 5": "every example is too long",
        "classify tuned": "needs a text encoder",
        "classify encoder": "no classification head",
        "chat encoder": "is a text encoder",
        "evaluate tuned --test chats.jsonl --label-column x": "--label-column is not for",
    }
    for line, cause in mistakes.items():
        assert cause in refusal(line)
    shutil.rmtree("decoder")
    assert "needs its base model" in refusal("chat tuned")


def test_a_model_that_was_trained_here_learns_to_stop(command, compiled):
    Path("text").write_text("cat mat world Hello\n" * 50)
    assert command("train lm --text text --preset char --max-steps 2 --out own")[0] == 0
    assert command("finetune own --train pairs.jsonl --method full --lr 0.002 --out tuned")[0] == 0
    assert command("finetune own --train pairs.jsonl --max-steps 2 --out adapter")[0] == 0
    assert command("generate tuned --prompt cat")[1] == "catmat\n"
    assert TextGenerator.load("adapter").model.generation["skip_ids"] == []


def test_the_example_that_is_shown_cannot_drive_a_terminal(command):
    write_rows("rows.jsonl", [{"text": "a\x1b[2Jb"}] * 3)
    assert "\x1b" not in command("finetune decoder --train rows.jsonl --max-steps 1 --out tuned")[2]


def test_a_chat_reads_only_what_is_new_and_answers_as_a_fresh_one_does(passes, compiled):
    generator = TextGenerator.load("decoder")
    conversation = Chat(generator, system="the cat")
    conversation.reply("Hello world", 5)
    for edit in False, True:
        if edit:
            conversation.messages[1]["content"] = "the mat"
        fresh = Chat(generator)
        fresh.messages = [dict(message) for message in conversation.messages]
        passes.clear()
        answer = conversation.reply("on", 5)
        read = sum(passes)
        assert answer == fresh.reply("on", 5) and conversation.messages == fresh.messages
        assert read < sum(passes) - read - (5 if edit else 20)


def test_a_long_chat_forgets_its_oldest_turns(compiled):
    conversation = Chat(TextGenerator.load("decoder"), system="a")
    for _ in range(12):
        conversation.reply("the cat sat", 4)
    assert conversation.forgotten and len(conversation.messages) == 25
    with pytest.raises(ValueError, match="the model reads 256"):
        conversation.reply("cat " * 300)
    assert len(conversation.messages) == 25


def test_going_on_from_another_text_gives_its_scores(compiled):
    model = fastseq.from_pretrained("decoder")
    decoding = model.start_decoding([[]])
    for ids in [3, 4, 5], [3, 4, 5], [3, 4, 5, 6, 7], [3, 9, 5], [8]:
        assert_close(decoding.step_to([ids]), model.predict([ids])[:, -1])


def test_a_classifier_reads_as_much_as_it_was_trained_on(command, compiled):
    assert command("finetune encoder --train tickets.csv --max-length 4 --max-steps 1 --out router")[0] == 0
    assert command("export router --out merged")[0] == 0
    assert Classifier.load("merged").max_length == Classifier.load("router").max_length == 4
    Path("other.csv").write_text("id,Text,Label\n1,the cat,cat\n")
    assert "over 1 examples" in command("evaluate router --test other.csv")[1]


def test_unknown_tokens_are_counted(command):
    Path("ja.csv").write_text("text,label\n" + "請求,1\n故障,2.0\n解約,2\n" * 3, "utf-8")
    messages = command("finetune encoder --train ja.csv --max-steps 1 --out router")[2]
    assert (
        "9 texts with characters or words that the model's vocabulary lacks" in messages and "of 2 labels" in messages
    )
