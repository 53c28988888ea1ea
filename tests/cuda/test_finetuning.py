"""Every task of `finetune` trains, resumes and runs on a GPU with the CPU's results."""

import json
import re
import shutil
import signal
import wave
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")

import fastseq
from fastseq.backends.cpu.precision import has_bf16
from fastseq.tasks import base
from fastseq.tasks.finetuning.choosing import JOBS
from fastseq.training.loop import Run
from tests.cuda.test_generation import BEEP, tiny_transcriber
from tests.helpers import FIXTURES, assert_close
from tests.tasks.finetuning.conftest import chat, workplace, write_rows  # noqa: F401
from tests.tasks.finetuning.test_tasks import PAIRS, ROWS

NUMBER = r"-?\d+(?:\.\d+)?"
COMPLETIONS = [{"prompt": a, "completion": b} for a, b in PAIRS]
EXAMPLES = ROWS | {
    "chat": [{"messages": chat(a, b)} for a, b in PAIRS],
    "completion": COMPLETIONS,
    "text": [{"text": f"{a} {b}"} for a, b in PAIRS],
    "reranking": [{"query": a, "passage": b, "label": int(b == "It")} for a, b in PAIRS],
}
SHORT = "--max-steps 2 --batch-size 2 --lr 0.001"


def with_rows(task):
    write_rows("rows.jsonl", EXAMPLES[task][:4])
    return "rows.jsonl"


def t5(task):
    tokenizer = fastseq.Tokenizer.from_pretrained("decoder")
    tokenizer.save_pretrained("t5")
    fastseq.T5(len(tokenizer), d_model=8, n_heads=2, head_width=4, n_layers=1, d_ff=8).save_pretrained("t5")
    return "t5", with_rows(task)


def vit(task):
    image = pytest.importorskip("PIL.Image")
    for i in range(4):
        Path("images", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        image.fromarray(np.random.randint(0, 256, (9, 9, 3), np.uint8)).save(f"images/{'ab'[i % 2]}/{i}.png")
    return shutil.copytree(FIXTURES / "pretrained" / "vit", "vit"), "images"


def whisper(task):
    pytest.importorskip("av")
    tiny_transcriber().save_pretrained("whisper")
    for step, word in (1, "low"), (2, "high"):
        with wave.open(f"{word}.wav", "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes((9000 * BEEP[::step]).astype("<i2").tobytes())
    write_rows("rows.jsonl", [{"audio": f"{word}.wav", "text": word, "language": "en"} for word in ("low", "high")])
    return "whisper", "rows.jsonl"


# For each kind of model, a function that returns the model's folder and the examples of a task.
STARTS = {
    base.LANGUAGE_MODEL: lambda task: ("decoder", with_rows(task)),
    base.ENCODER: lambda task: ("encoder", with_rows(task)),
    base.ENCODER_DECODER: t5,
    base.IMAGE_CLASSIFIER: vit,
    base.SPEECH: whisper,
}


def succeeds(command, line, data=b""):
    status, output, messages = command(line, data)
    assert status == 0, messages
    return output, messages


def losses_of(folder):
    records = map(json.loads, Path(folder, "log.jsonl").read_text().splitlines())
    return [value for record in records for key, value in record.items() if key.endswith("loss")]


def assert_same_output(command, line, data=b""):
    """The words are the same on both devices, and the numbers are close."""
    found, expected = (succeeds(command, f"{line} --device {device}", data)[0] for device in ("cuda", "cpu"))
    assert expected.strip() and re.sub(NUMBER, "", found) == re.sub(NUMBER, "", expected)
    numbers = (list(map(float, re.findall(NUMBER, output))) for output in (found, expected))
    np.testing.assert_allclose(*numbers, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "task", "method"),
    [(kind, task, job.method) for kind in JOBS for task, job in JOBS[kind].items()]
    + [(base.LANGUAGE_MODEL, "preference", "full"), (base.ENCODER, "regression", "lora")],
)
def test_a_task_trains_and_is_evaluated(command, launched, kind, task, method):
    model, data = STARTS[kind](task)
    line = f"finetune {model} --train {data} --valid {data} --task {task} --method {method} {SHORT}"
    for device in "cuda", "cpu":
        succeeds(command, f"{line} --precision float32 --device {device} --out {device}")
    assert_close(losses_of("cuda"), losses_of("cpu"), 1e-3)
    assert_same_output(command, f"evaluate cuda --test {data}")


@pytest.mark.parametrize(("task", "method"), [("chat", "lora"), ("preference", "lora"), ("regression", "full")])
def test_an_interrupted_run_resumes_on_either_device(command, launched, monkeypatch, task, method):
    model, data = STARTS[base.ENCODER if task == "regression" else base.LANGUAGE_MODEL](task)
    line = f"finetune {model} --train {data} --valid {data} --method {method} {SHORT} --max-steps 4 --precision float32"
    succeeds(command, f"{line} --out whole")
    with monkeypatch.context() as patch:
        patch.setattr(Run, "call_back", lambda run, _: signal.raise_signal(signal.SIGTERM))
        for device in "cuda", "cpu":
            assert command(f"{line} --out parts --resume --device {device}")[0] != 0
    assert "resuming after step 2" in succeeds(command, f"{line} --out parts --resume --device cuda")[1]
    assert_close(losses_of("parts")[-1], losses_of("whole")[-1], 1e-3)


def test_an_adapter_is_trained_further_and_then_runs_and_is_exported(command, launched):
    line = f"--train {with_rows('chat')} {SHORT} --precision float32 --recompute"
    for device in "cuda", "cpu":
        succeeds(command, f"finetune decoder {line} --device {device} --out first-{device}")
        succeeds(command, f"finetune first-{device} {line} --device {device} --out {device}")
    assert_close(losses_of("cuda"), losses_of("cpu"), 1e-3)
    assert_same_output(command, "generate cuda --prompt cat --seed 1 --max-tokens 5 --draft decoder")
    assert_same_output(command, "chat cuda --max-tokens 5", b"cat\nworld\n")
    succeeds(command, "export cuda --out exported")
    fastseq.TextGenerator.load("cuda", "cuda").save_pretrained("saved")
    for found, expected in zip(*(fastseq.from_pretrained(name).params for name in ("saved", "exported")), strict=True):
        assert_close(found, expected)


def test_a_model_from_a_gpu_gives_the_same_gguf_file(cupy, command):
    pytest.importorskip("gguf")
    generator = pytest.importorskip("tests.tasks.language.talker").talker()
    for device, move in ("cpu", fastseq.to_cpu), ("cuda", fastseq.to_gpu):
        move(generator.model)
        generator.save(f"{device}/model")
        succeeds(command, f"export {device}/model --out {device}/model.gguf")
    assert Path("cuda/model.gguf").read_bytes() == Path("cpu/model.gguf").read_bytes()


def test_labels_tags_boxes_and_embeddings(command, launched):
    for task in "tagging", "reranking":
        succeeds(command, f"finetune encoder --train {with_rows(task)} --task {task} {SHORT} --out {task}")
    assert_same_output(command, "tag tagging", b"the cat on the mat It world cat\n")
    assert_same_output(command, "classify reranking --query on", b"cat\nIt\n")
    vit("classification")
    assert_same_output(command, "classify vit images/a/0.png")
    shutil.copytree(FIXTURES / "pretrained" / "detr", "detr")
    assert_same_output(command, "detect detr images/a/0.png --threshold 0")
    assert_close(*(fastseq.Embedder.load("encoder", device).embed(["a cat", "on"]) for device in ("cuda", "cpu")), 1e-4)


def test_a_checkpoint_in_bfloat16_trains_and_runs_in_float32(command, launched):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    path = "decoder/model.safetensors"
    save_file({key: x.astype(bfloat16) for key, x in load_file(path).items()}, path)
    line = f"finetune decoder --train {with_rows('chat')} {SHORT}"
    succeeds(command, f"{line} --device cuda --out cuda")
    succeeds(command, f"{line} --precision float32 --out cpu")
    assert_close(losses_of("cuda"), losses_of("cpu"), 1e-3)
    succeeds(command, f"{line} --max-steps 3 --resume --device cuda --out cpu")
    assert_same_output(command, "evaluate cuda --test rows.jsonl")
    assert_same_output(command, "evaluate cuda --test rows.jsonl --weights bfloat16")


def test_a_run_in_mixed_precision_says_that_a_gpu_continues_in_float32(command, launched):
    if not has_bf16():
        pytest.skip("this processor has no fast bfloat16")
    line = f"finetune decoder --train {with_rows('chat')} {SHORT} --out run --resume"
    succeeds(command, line)
    assert "was in bf16, and continues in float32" in succeeds(command, f"{line} --max-steps 3 --device cuda")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("generate decoder --weights int8", "int8 weights"),
        ("generate decoder --precision bf16", "the precision bf16"),
        ("finetune decoder --train chats.jsonl --out out --weights int4", "int4 weights"),
        ("finetune decoder --train chats.jsonl --out out --weights bfloat16", "bfloat16 weights"),
        ("finetune decoder --train chats.jsonl --out out --precision bf16", "the precision bf16"),
    ],
)
def test_what_needs_the_cpu_is_refused_by_name(cupy, command, line, cause):
    status, output, messages = command(f"{line} --device cuda")
    assert (status, output) == (1, "") and re.search(f"error: {cause} runs? only on the CPU", messages)
    assert not list(Path().glob("out/*"))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_model_that_reads_images_trains_and_answers(command, launched, method):
    vit("classification")
    shutil.copytree(FIXTURES / "pretrained" / "smolvlm", "smolvlm")
    write_rows(
        "rows.jsonl", [{"prompt": "what?", "completion": x[0], "image": f"images/{x}.png"} for x in ("a/0", "b/1")]
    )
    line = f"finetune smolvlm --train rows.jsonl --valid rows.jsonl --method {method} {SHORT} --precision float32"
    for device in "cuda", "cpu":
        succeeds(command, f"{line} --device {device} --out {device}")
    assert_close(losses_of("cuda"), losses_of("cpu"), 1e-3)
    assert_same_output(command, "evaluate cuda --test rows.jsonl")
    assert_same_output(command, "chat cuda --image images/a/0.png --max-tokens 5", b"what?\nand?\n")
