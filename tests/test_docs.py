"""The code in the docs. A page's `python` blocks are one program; a `py` block needs what its test here provides."""

import argparse
import doctest
import re
import shlex
import shutil
import tomllib

import numpy as np
import pytest
import soundfile
from PIL import Image

import fastseq
from fastseq.cli import make_parser
from fastseq.tasks.language import presets
from fastseq.tasks.translation import presets as translation
from fastseq.training.settings import changed
from tests.cuda.conftest import chosen_cupy, cupy  # noqa: F401
from tests.helpers import FIXTURES, MINILM, ROOT, SMOLLM, from_hub, run_python, slow
from tests.tasks.test_speech import RATE, folder, spoken  # noqa: F401

PAGES = [
    "README.md",
    "README.ja.md",
    "CONTRIBUTING.md",
    *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md"))),
]
SEEDS = [0, *(pytest.param(seed, marks=slow) for seed in range(1, 30))]
MEDIA_PAGES = "docs/images_and_audio.md", "docs/speech.md"
GIVEN = """
import numpy as np, fastseq
batches = held_out = [(np.ones((2, 3), int), np.ones((2, 3), int))]
model, optimizer, plan = fastseq.SimpleRnnlm(5, 4, 4), fastseq.Adam(), fastseq.TrainingPlan(max_steps=1)
Wx, Wh, b = np.ones((2, 8), "f"), np.ones((2, 8), "f"), np.ones(8, "f")
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def fragments():
    pages = [page for page in PAGES if page not in MEDIA_PAGES]
    tune, chat, bert, gpu, mpi = (code for page in pages for code in blocks(page, "py"))  # a new one needs a test
    return {"tune": tune, "chat": chat, "bert": bert, "gpu": gpu, "mpi": mpi}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_code_in_the_docs_runs_and_prints_what_they_show(page, seed, tmp_path, monkeypatch, capsys, compiled):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "translator_v1", "en-de")
    shutil.copytree(FIXTURES / "language_model_v1", "novel")
    np.random.seed(seed)
    names = {}
    text = (ROOT / page).read_text(encoding="utf-8")
    for code, output in re.findall(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", text, re.DOTALL):
        exec(code, names)
        printed = capsys.readouterr().out
        assert printed == output or not output


@pytest.mark.parametrize("seed", SEEDS)
def test_the_examples_in_docstrings_give_what_they_show(seed, compiled):
    runner = doctest.DocTestRunner()
    for name in set(fastseq.__all__) - {"__version__"}:
        public = getattr(fastseq, name)
        for test in doctest.DocTestFinder().find(public, name, extraglobs={"np": np, "fastseq": fastseq}):
            np.random.seed(seed)
            runner.run(test)
    assert runner.tries > 50 and not runner.failures


def commands_in(text):
    """The arguments of each `fastseq` command, without any pipe, redirection or comment."""
    lines = re.findall(r"(?:^\s*|^\$ |\| |&& |mpiexec -n \d+ )fastseq (.*)", text.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(re.split(r" [<>|#] ", line)[0]) for line in lines if "--help" not in line]


def parsers_under(parser):
    yield parser
    for action in parser._actions:
        for child in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from parsers_under(child)


def test_every_command_in_the_docs_has_valid_options():
    shown = [x for page in PAGES for x in blocks(page, "sh")]
    shown += [line for page in PAGES for x in blocks(page, "console") for line in x.splitlines() if line[:2] == "$ "]
    commands = commands_in("\n".join(shown))
    assert len(commands) > 30
    for words in commands:
        make_parser().parse_args(words)


def test_every_commands_help_ends_with_a_valid_example():
    for parser in parsers_under(make_parser()):
        examples = commands_in(parser.epilog)
        assert any(" ".join(["fastseq", *words]).startswith(parser.prog) for words in examples), parser.prog
        for words in examples:
            make_parser().parse_args(words)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^   (\w+)[\w.]*$", (ROOT / "docs/reference.rst").read_text(), re.MULTILINE)
    assert set(listed) == set(fastseq.__all__) - {"__version__"}


def test_the_extra_all_has_what_the_commands_need():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(extras["all"]) == {
        x for name in ("text", "data", "hub", "vision", "audio", "plot", "serve", "gguf") for x in extras[name]
    }


def test_the_chat_fragment_gets_its_answer(fragments, capsys):
    from_hub(SMOLLM)
    exec(fragments["chat"], {"fastseq": fastseq})
    assert capsys.readouterr().out.strip() == "The capital of France is Paris."


@slow
def test_the_fine_tuning_fragment_learns_and_chats(fragments, capsys, tmp_path, monkeypatch):
    from_hub(MINILM), from_hub(SMOLLM), monkeypatch.chdir(tmp_path)
    exec(fragments["tune"], {"fastseq": fastseq})
    printed = capsys.readouterr().out
    assert "'delivery'" in printed and "Paris" in printed


@slow
def test_the_bert_fragment_fills_its_mask(fragments, capsys):
    from_hub("google-bert/bert-base-uncased")
    exec(fragments["bert"], {"fastseq": fastseq})
    assert capsys.readouterr().out.strip() == "capital"


def test_the_fragments_for_images_and_audio_run(folder, capsys, tmp_path, monkeypatch, compiled):  # noqa: F811
    """On tiny checkpoints, in folders that have the real ones' names."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "pretrained/vit", "google/vit-base-patch16-224")
    shutil.copytree(FIXTURES / "pretrained/detr", "facebook/detr-resnet-50")
    shutil.copytree(folder, "openai/whisper-tiny")
    for name in "cat.jpg", "street.jpg":
        Image.new("RGB", (9, 9)).save(name)
    soundfile.write("talk.wav", spoken(["low"]), RATE)
    for code in (code for page in MEDIA_PAGES for code in blocks(page, "py")):
        exec(code, {"fastseq": fastseq})
    assert "en low" in capsys.readouterr().out and (tmp_path / "boxes.png").exists()
    assert fastseq.Transcriber.load("my-whisper").languages == ["en", "de"]


def test_the_gpu_fragment_moves_its_model_and_layer(fragments, cupy):  # noqa: F811
    exec(GIVEN + fragments["gpu"].replace("8000", "5, d_model=8, n_heads=2, n_layers=1, d_ff=8"), names := {})
    assert all(isinstance(W, cupy.ndarray) for W in names["model"].params + names["layer"].params)


def test_the_mpi_fragment_trains(fragments, tmp_path):
    pytest.importorskip("mpi4py")
    run_python(f"import os; os.chdir({str(tmp_path)!r}){GIVEN}{fragments['mpi']}")
    assert (tmp_path / "run" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("page", "preset"),
    [("translation", changed(translation.LAPTOP, translation.PRESETS["fast"])), ("language", presets.LAPTOP)],
)
def test_the_documented_settings_are_the_default_preset(page, preset):
    (text,) = blocks(f"docs/{page}.md", "toml")
    assert changed(preset, tomllib.loads(text)) == preset
