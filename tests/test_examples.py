import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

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


def test_the_readmes_code_runs(compiled):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["dq"].shape == names["q"].shape
