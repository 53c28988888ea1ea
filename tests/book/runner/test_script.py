"""Under `fastseq run`, a script behaves as it does under `python`."""

import re
import shutil

import pytest

SCRIPTS = {
    "surroundings": "'doc'\nimport sys\nprint(sys.argv, sys.path[0], __name__, __file__, __doc__, sorted(globals()))",
    "exit status": "import sys\nprint('out')\nsys.exit(3)",
    "exit message": "raise SystemExit('stop')",
    "traceback": "def f():\n    return 1 / 0\nf()",
    "error in an import": "import broken",
    "caught in an import": "import traceback\ntry:\n    import broken\nexcept KeyError:\n    traceback.print_exc()",
    "syntax error": "x = = 1",
    "syntax error in an import": "import unparsable",
    "syntax warning": "import sys\nprint(sys.argv is 1)",
    "interrupt": "raise KeyboardInterrupt",
    "own excepthook": "import sys\nsys.excepthook = lambda kind, error, tb: print(tb.tb_frame.f_code.co_name)\n1 / 0",
    "pickling": "import pickle\nclass A: pass\nprint(type(pickle.loads(pickle.dumps(A()))))",
    "future import": "from __future__ import annotations\nx: Missing = 1\nprint(__annotations__)",
    "at exit": "import atexit\nword = 'bye'\natexit.register(lambda: print(word))",
    "byte order mark": "\ufeffprint('ok')\r\n",
    "empty": "",
}


@pytest.mark.parametrize("code", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_cannot_tell(checkout, code):
    checkout.write("ch07/script.py", code)
    checkout.write("ch07/broken.py", "{}['LSTM']")
    checkout.write("ch07/unparsable.py", "class LSTM(")
    arguments = "../ch07/script.py", "--", "-v", "--force", "--version", "-h", "two words"
    plain, fast = checkout.python(*arguments), checkout.fastseq("run", *arguments)
    stderr, own_lines = re.subn(r"fastseq: found none .*\n", "", fast.stderr)
    assert (fast.returncode, fast.stdout, stderr) == (plain.returncode, plain.stdout, plain.stderr)
    assert own_lines == (code != SCRIPTS["syntax error"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script to run"),
        (["missing.py"], "cannot open 'missing.py': No such file"),
        (["."], "cannot open '.'"),
        (["--keep", "Lstm", "rnnlm.py"], "'Lstm' cannot be kept"),
    ],
)
def test_a_bad_command_line_gets_a_message(checkout, arguments, message):
    done = checkout.fastseq("run", *arguments)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_reaching_into_a_replaced_layer_gets_a_hint(checkout):
    code = "from common.time_layers import *\nTimeLSTM(np.ones((1, 4)), np.ones((1, 4)), np.ones(4)).layers"
    checkout.write("ch06/script.py", "import sys\nsys.path.append('..')\n" + code)
    assert checkout.fastseq("run", "script.py").stderr.endswith("use --keep TimeLSTM for the book's\n")


def test_profile_counts_the_calls_of_each_layer(checkout):
    shutil.rmtree(checkout.root / "common")
    script = """
        import fastseq
        from common.optimizer import SGD
        class Mine:
            def forward(self): pass
        Mine().forward()
        fastseq.RnnlmTrainer(fastseq.Rnnlm(7, 4, 4), SGD()).fit([1] * 30, [2] * 30, 1, 2, 5, 0.25)
    """
    rows = dict(
        re.findall(r"^  (\S+) +(\d+) +[\d.]+ +[\d.]+%$", checkout.run(script, "--profile").stderr, re.MULTILINE)
    )
    assert rows.pop("Mine.forward") == "1" and set(rows.values()) == {"3"}
    assert {"TimeLSTM.backward", "TimeAffineSoftmaxWithLoss.forward", "SGD.update", "clip_grads"} <= rows.keys()
