import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from fastseq.translation import settings
from tests.helpers import FIXTURES, ROOT

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
TEXT = "the cat sat on the mat\na dog ran\n" * 100


def train_on(folder, train, test):
    (folder / "ptb.train.txt").write_bytes(train)
    (folder / "ptb.test.txt").write_bytes(test)
    command = [sys.executable, ROOT / "examples" / "train_rnnlm_ptb.py", folder, "--epochs", "3"]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_ptb_script_reads_text_as_people_save_it(tmp_path):
    untidy = "\ufeff" + TEXT.replace("\n", "\r\n\r\n").rstrip()
    outputs = [train_on(tmp_path, text.encode(), text.encode()).stdout for text in (TEXT, untidy)]
    clean, other = (re.search(r"test perplexity ([\d.]+)", output)[1] for output in outputs)
    assert clean == other


@pytest.mark.parametrize(("test", "message"), [(b"a zebra", "such as 'zebra'"), ("猫".encode("shift_jis"), "as UTF-8")])
def test_the_ptb_script_names_what_it_cannot_read(tmp_path, test, message):
    done = train_on(tmp_path, TEXT.encode(), test)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch, compiled):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "translator_v1", "en-de")
    for code in blocks(page, "python"):
        exec(code, {})


def test_the_documented_settings_are_the_default_preset():
    (text,) = blocks("docs/translation.md", "toml")
    assert settings.resolve("laptop", tomllib.loads(text)) == settings.resolve("laptop", {})
