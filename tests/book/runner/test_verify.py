"""`--verify` replaces retyped definitions, keeps every changed one, and leaves no trace in the user's program."""

import inspect
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from fastseq.book.runner import source
from fastseq.book.runner.session import Session
from fastseq.book.runner.verify import CASES, trials
from fastseq.book.runner.verify.sandbox import undisturbed
from tests.book.runner import retyped

RETYPED = Path(retyped.__file__).read_text(encoding="utf-8")
NAMES = [x.name for x in source.definitions(source.parse(RETYPED.encode(), "retyped.py"))]
FORWARD = "        self.x = x\n"

# The definition, the text to change, what it becomes, and what the report must say.
PLANTED = [
    # Typos
    ("TimeLSTM", "dWh += h.T", "dWh += c.T", "TimeLSTM.backward: dWh differs"),
    ("TimeLSTM", "f, g, i, o = np.split", "i, g, f, o = np.split", "TimeLSTM.forward: hs differs"),
    ("TimeLSTM", "self.dh = dh", "self.dh = dc", "the attribute dh differs"),
    ("Affine", "self.grads[1][...] =", "self.grads[1] =", "Affine.backward: db differs"),
    ("Affine", "= [W, b]", "= [W.copy(), b]", "out differs in the second call"),
    ("TimeEmbedding", "np.add.at(self.grads[0], self.idx, dout)", "self.grads[0][self.idx] += dout", "dW differs"),
    ("TimeLSTM", "np.zeros((len", "np.empty((len", "TimeLSTM.forward: hs differs"),
    ("clip_grads", "g *= min", "g = g * min", "the effect on grads differs"),
    ("clip_grads", "    for g in grads:\n", "    while len(grads):\n        g = grads[0]\n", "a loop does not end"),
    # Only on large or small values
    ("sigmoid", "np.exp(-a)", "np.exp(-np.maximum(a, -500))", "500 in line"),
    ("sigmoid", "np.exp(-a)", "np.exp(-a.clip(-50, 50))", "a.clip in line"),
    ("softmax", " - np.max(x, axis=-1, keepdims=True)", "", "differs with large logits"),
    ("softmax", "np.max(x, axis=-1, keepdims=True)", "np.max(x)", "differs with large logits"),
    ("Affine", FORWARD, "        self.x = x = np.minimum(x, 4)\n", "out differs with large inputs"),
    ("Affine", FORWARD, "        self.x = x = np.minimum(x, 1e12)\n", "which the book does not have"),
    ("TimeLSTM", "dh = dh + dhs[:, t]", "dh = np.minimum(dh + dhs[:, t], 50)", "differs with large gradients"),
    ("AdaGrad", "1e-7", "1e-8", "AdaGrad.update: the effect on params"),
    ("clip_grads", "1e-6 + ", "", "differs with small values"),
    ("TimeSoftmaxWithLoss", "labels[rows]]).mean", "labels[rows]] + 1e-7).mean", "1e-07 in line"),
    # Only in a later call
    ("TimeEmbedding", "self.grads[0].fill(0)", "pass", "dW differs in the second call"),
    ("TimeLSTM", "self.c if self.stateful and", "self.c if", "hs differs in the second call"),
    ("AdaGrad", "squares += grad**2", "squares[...] = grad**2", "differs in the second call"),
    ("AdaGrad", "        if self.h", "        self.lr *= 1 - 1e-9\n        if self.h", "which the book does not have"),
    ("Affine", FORWARD, "        self.x = x.copy()\n", "a copy of x in forward"),
    # Only in an edge case
    ("TimeSoftmaxWithLoss", "(dout / len(rows))", "(dout / len(dx))", "dx differs with ignored labels"),
    ("TimeSoftmaxWithLoss", "!= self.ignore_label", "!= -1", "differs with ignored labels"),
    ("TimeSoftmaxWithLoss", "!= self.ignore_label", "> self.ignore_label", "differs with ignored labels"),
    ("clip_grads", "min(ratio, 1)", "ratio if ratio < 2 else 1", "the effect on grads differs"),
    ("TimeSoftmaxWithLoss", "(dout / len", "(1 / len", "dx differs"),
    ("TimeLSTM", "self.h, self.c = h, c\n\n", "self.h, self.c = h, None\n\n", "hs differs after set_state"),
    ("TimeLSTM", "reversed(range(len(self.cache)))", "range(len(self.cache))[::-1][:10]", "with long sequences"),
    ("TimeEmbedding", "self.params[0][xs]", "self.params[0][np.maximum(xs, 0)]", "with zeros and the id -1"),
    ("Affine", FORWARD, FORWARD + "        if x.ndim == 3:\n            x = x[0]\n", "a case of `x.ndim == 3`"),
    ("softmax", "sum(axis=-1,", "sum(axis=min(x.ndim - 1, 1),", "differs with three axes"),
    # Random numbers
    ("TimeDropout", "random(xs.shape)", "random((len(xs), 1, xs.shape[2]))", "TimeDropout.forward: the"),
    ("TimeDropout", " / (1 - self.dropout_ratio)", "", "the scale of out differs"),
    ("UnigramSampler", "replace=False", "replace=True", "whether it repeats a word"),
    ("UnigramSampler", "p=p / p.sum()", "p=p**0.5 / (p**0.5).sum()", "the distribution differs"),
    ("Affine", FORWARD, FORWARD + "        np.random.rand()\n", "its use of random numbers"),
    # Side effects, and another interface
    ("Affine", FORWARD, FORWARD + "        print(x.shape)\n", "Affine.forward: what it prints"),
    ("Affine", FORWARD, FORWARD + "        np.save('x', x)\n", "np.save in line"),
    ("Affine", FORWARD, FORWARD + "        open('log', 'w')\n", "open in line"),
    ("Affine", FORWARD, FORWARD + "        global calls\n        calls = 1\n", "`global` in line"),
    ("Affine", FORWARD, FORWARD + "        self.largest = x.max()\n", "an extra attribute, largest"),
    ("Affine", "    def forward", "    def __len__(self):\n        return 1\n\n    def forward", "an extra method"),
    ("Affine", "    def forward", "    kind = 1\n\n    def forward", "a class attribute"),
    ("softmax", "    powers = ", "    x -= x.max()\n    powers = ", "the effect on its arguments"),
    ("AdaGrad", "lr=0.01", "lr=0.1", "takes other arguments: (lr=0.1)"),
    ("TimeLSTM", "Wx, Wh, b, stateful", "Wh, Wx, b, stateful", "takes other arguments"),
    ("TimeSoftmaxWithLoss", "(self):", "(self, ignore_label=-1):", "the argument ignore_label"),
]


def adopted(code, monkeypatch, tmp_path, script=""):
    """Returns each definition of a module, by name, after a verifying session has seen the module and a script."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    session, module, tree = Session(), ModuleType("mine"), source.parse(code.encode(), "mine.py")
    session.verify, module.__file__ = True, "mine.py"
    session.read(source.parse(script.encode(), "script.py"), "script.py", is_main=True)
    session.read(tree, "mine.py")
    exec(compile(tree, "mine.py", "exec"), vars(module))
    session.adopt(module, tree)
    return {x.name: x for x in session.definitions}


def code_of(*names):
    return "import numpy as np\n" + "".join(inspect.getsource(getattr(retyped, name)) for name in names)


def test_retyped_definitions_are_replaced(monkeypatch, tmp_path):
    found = adopted(RETYPED, monkeypatch, tmp_path)
    assert {name: x.kept_because for name, x in found.items()} == dict.fromkeys(NAMES)


@pytest.mark.parametrize(("name", "old", "new", "report"), PLANTED)
def test_a_planted_change_is_kept_and_named(name, old, new, report, monkeypatch, tmp_path, capsys):
    code = code_of(name)
    assert code.count(old) == 1
    helpers = "" if name.islower() else "from fastseq import sigmoid, softmax\n"
    np.random.seed(1)
    found = adopted(helpers + code.replace(old, new), monkeypatch, tmp_path)[name]
    assert found.kept_because and report in found.difference
    assert getattr(found.module, name) is found.original
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert capsys.readouterr() == ("", "") and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", CASES)
def test_every_trial_runs_on_fastseqs_own_definition(name):
    ours = getattr(sys.modules["fastseq"], name)
    with undisturbed():
        assert trials.first_difference(name, CASES[name], lambda: ours, ours, ()) is None


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("layer.backward(dy=1)", "script.py, line 1, has `dy=`"),
        ("layer.backward(**named)", "has `**`"),
        ("print(layer.x)", "has `.x`"),
        ("getattr(layer, 'x', None)", "has `.x`"),
        ("Affine.forward = print", "changes it"),
    ],
)
def test_a_definition_is_kept_for_code_that_needs_its_own_names(script, reason, monkeypatch, tmp_path):
    assert reason in adopted(code_of("Affine"), monkeypatch, tmp_path, script)["Affine"].kept_because


def test_what_uses_a_changed_definition_is_kept(monkeypatch, tmp_path):
    found = adopted(code_of("TimeLSTM", "sigmoid").replace("(-a)", "(a)"), monkeypatch, tmp_path)
    assert found["TimeLSTM"].kept_because == "it uses sigmoid, which is kept"


def test_a_class_that_already_has_a_subclass_is_kept(monkeypatch, tmp_path):
    found = adopted(code_of("Affine") + "class Mine(Affine): pass", monkeypatch, tmp_path)
    assert found["Affine"].kept_because == "Mine already inherits from it"


SHOW = "\nprint(*[x.__name__ for x in (sigmoid, TimeLSTM) if 'fastseq' in x.__module__])\n"
TRAIN = """
weights = [np.random.randn(*shape).astype("f") / 2 for shape in ((7, 5), (5, 28), (7, 28), (28,))]
embed, lstm, loss, optimizer = TimeEmbedding(weights[0]), TimeLSTM(*weights[1:]), TimeSoftmaxWithLoss(), AdaGrad(0.1)
ids = np.random.randint(7, size=(4, 6))
for step in range(10):
    print(loss.forward(lstm.forward(embed.forward(ids[:, :-1])), ids[:, 1:]))
    embed.backward(lstm.backward(loss.backward()))
    optimizer.update(embed.params + lstm.params, embed.grads + lstm.grads)
"""


@pytest.mark.parametrize("definitions", [RETYPED, "from mine import *\n"], ids=["in the script", "in a module"])
def test_a_script_keeps_its_losses(checkout, definitions):
    checkout.write("ch06/mine.py", RETYPED)
    fast = checkout.run("import numpy\nnumpy.random.seed(0)\n" + definitions + TRAIN, "--verify")
    plain = checkout.python("script.py")
    np.testing.assert_allclose(*(np.array(x.stdout.split(), float) for x in (fast, plain)), rtol=1e-4)
    assert fast.stderr == f"fastseq: replaced {len(NAMES)} of the book's definitions; verified: {', '.join(NAMES)}\n"


def test_the_summary_suggests_verifying_and_then_names_a_typo(checkout):
    code = code_of("TimeLSTM", "sigmoid").replace("dWh += h.T", "dWh += c.T") + SHOW
    plain, verified = checkout.run(code), checkout.run(code, "--verify")
    assert plain.stdout == "\n" and "try --verify" in plain.stderr
    assert verified.stdout == "sigmoid\n"
    assert verified.stderr.splitlines()[1:] == ["  TimeLSTM.backward: dWh differs (ch06/script.py:4)"]


@pytest.mark.parametrize(
    "change", ["def sigmoid(x): return x", "if True:\n    sigmoid = abs", "from os import stat as sigmoid"]
)
def test_a_script_that_changes_a_helper_keeps_what_uses_it(checkout, change):
    assert checkout.run(code_of("sigmoid", "TimeLSTM") + change + SHOW, "--verify").stdout == "\n"


def test_install_verifies_the_definitions_above_it(checkout):
    checkout.write(
        "ch06/script.py", code_of("sigmoid", "TimeLSTM") + "import fastseq\nfastseq.install(verify=True)" + SHOW
    )
    assert checkout.python("script.py").stdout == "sigmoid TimeLSTM\n"


def test_install_keeps_a_definition_whose_helper_is_defined_again_below_it(checkout):
    install = "from fastseq import install, sigmoid\n" + code_of("TimeLSTM") + "install(verify=True)\n"
    checkout.write("ch06/script.py", install + "def sigmoid(x): return x" + SHOW)
    assert checkout.python("script.py").stdout == "\n"


@pytest.mark.parametrize("first", ["pass", "%load_ext fastseq"])
def test_a_notebook_follows_definitions_as_they_are_edited(checkout, first):
    good, bad = code_of("sigmoid"), code_of("sigmoid").replace("(-a)", "(a)")
    cells = [first, "import fastseq\nfastseq.install(verify=True)", code_of("TimeLSTM"), good + SHOW, bad + SHOW]
    cells += [good + SHOW, "sigmoid = abs" + SHOW, good + "1 + 1"]
    shell = "from IPython import InteractiveShell\nshell = InteractiveShell.instance(ipython_dir='.')\n"
    done = checkout.python("-c", f"{shell}for cell in {cells}: shell.run_cell(cell).raise_error()")
    assert done.stdout == "sigmoid TimeLSTM\n\nsigmoid TimeLSTM\n\nOut[0]: 2\n"
    assert "sigmoid: the result differs (a cell:2)" in done.stderr


def test_force_keeps_a_definition_that_takes_other_arguments(checkout):
    checkout.edit("common/functions.py", "def sigmoid(x):", "def sigmoid(x, gain=1):")
    done = checkout.run("from common.time_layers import *" + SHOW, "--force", "-v")
    assert done.stdout == "\n" and "kept, since it takes other arguments: (x, gain=1)" in done.stderr


def test_force_and_verify_cannot_be_combined(checkout):
    checkout.write("ch06/script.py", "")
    assert "cannot be combined" in checkout.fastseq("run", "--force", "--verify", "script.py").stderr
