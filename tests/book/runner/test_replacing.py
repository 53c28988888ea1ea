"""What is replaced, and that no edit is lost."""

import ast
import codecs
import shutil

import pytest

import fastseq
from fastseq.book.runner import fingerprints
from tests.book.runner.conftest import PRELUDE

IMPORTS = """
from common.functions import *
from common.time_layers import *
from ch07.rnnlm_gen import Rnnlm, RnnlmGen
"""
SHOW = """
print(*[x.__name__ for x in (sigmoid, relu, LSTM, TimeLSTM, TimeAffine, Rnnlm, RnnlmGen) if "fastseq" in x.__module__])
"""
ALL = "sigmoid relu LSTM TimeLSTM TimeAffine Rnnlm RnnlmGen\n"
WITHOUT_LSTM = "sigmoid relu TimeAffine\n"
GENERATE = "print(RnnlmGen().generate())\n"


def test_the_table_has_every_name_and_each_has_a_replacement():
    assert fingerprints.recorded().keys() == fingerprints.MODULE_OF.keys() <= set(fastseq.__all__)
    assert fingerprints.replacement("Trainer", "korean") is not fingerprints.replacement("Trainer", "japanese")


def test_a_fingerprint_is_the_same_on_every_python():
    code = "class A(B):\n  def f(self, x=None, *y):\n    return [z[0, ::-1] for z in y if x] or u'가', -1e-7, ..."
    assert fingerprints.fingerprint(ast.parse(code).body[0]) == "6d2ef2ac6adfe9d4e6c8"


def test_a_fingerprint_sees_every_change_but_comments_docstrings_and_layout():
    def of(code):
        return fingerprints.fingerprint(ast.parse(code).body[0])

    assert of("def f(x=0): return x+1") == of("def f(x = 0):\n\t'''説明'''\n\n\treturn (x +\n 1)  # note")
    bodies = "x+1", "x+1.0", "x+True", "1+x", "x-1", "x+0", "x+''", "x+None", "x[0:]", "x[:0]", "x[:]"
    others = "def f(x): return x+1", "def f(x=1): return x+1", "@g\ndef f(x=0): return x+1", "def f(*, x=0): return x+1"
    assert len({of(code) for code in [*(f"def f(x=0): return {body}" for body in bodies), *others]}) == 15


def test_stock_definitions_are_replaced_and_one_line_says_so(checkout):
    done = checkout.run(IMPORTS + "print('after the imports', file=sys.stderr)" + SHOW)
    assert done.stdout == ALL
    assert done.stderr == "fastseq: replaced 7 of the book's definitions\nafter the imports\n"


def test_files_as_people_save_them_are_still_stock(checkout):
    checkout.edit("common/time_layers.py", "class LSTM:", 'class LSTM :  # 長短期記憶\n\n    """메모"""\n')
    for name, prefix, encoding in (
        ("time_layers", codecs.BOM_UTF8, "utf-8"),
        ("functions", b"# coding: cp932\n", "cp932"),
    ):
        path = checkout.root / "common" / f"{name}.py"
        path.write_bytes(
            prefix + ("# 関数\n" + path.read_text("utf-8")).rstrip().replace("\n", "\r\n").encode(encoding)
        )
    assert checkout.run(IMPORTS + SHOW).stdout == ALL


def test_an_edit_is_kept_with_all_that_use_it(checkout):
    checkout.edit("common/functions.py", '"sigmoid"', '"mine"')
    done = checkout.run(IMPORTS + SHOW + GENERATE, "-v")
    assert done.stdout == "relu TimeAffine\nRnnlm TimeLSTM LSTM mine\n"
    summary, *reasons = done.stderr.splitlines()
    assert summary.endswith(
        "replaced 2 of the book's definitions; kept as written: sigmoid, TimeLSTM, LSTM, Rnnlm, RnnlmGen"
        "; if you typed the code in, try --verify or install(verify=True)"
    )
    assert "  sigmoid (common/functions.py:3): kept, since it differs from the book's" in reasons
    assert "  TimeLSTM (common/time_layers.py:4): kept, since it uses LSTM, which is kept" in reasons


def test_force_replaces_edits_but_not_namesakes_elsewhere(checkout):
    checkout.edit("common/functions.py", '"sigmoid"', '"mine"')
    checkout.write("ch06/tools.py", "def normalize(text): return text.lower()")
    done = checkout.run(IMPORTS + "import tools" + SHOW + "print(tools.normalize('A'))", "--force")
    assert done.stdout == ALL + "a\n" and "kept" not in done.stderr


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_keep_keeps_a_name_with_all_that_use_it(checkout, options):
    assert checkout.run(IMPORTS + SHOW, "--keep", "LSTM", *options).stdout == WITHOUT_LSTM


@pytest.mark.parametrize(
    "addition",
    [
        "LSTM.forward = lambda self: 'mine'",
        "for kind in [LSTM]: setattr(kind, 'forward', lambda self: 'mine')",
        "def sigmoid(x): return 'mine'",
        "sigmoid = lambda x: 'mine'",
        "if True:\n    class LSTM:\n        def forward(self): return 'mine'",
        "class Mine(LSTM):\n    def forward(self): return 'mine'\nLSTM = Mine",
        "str = lambda x: 'mine'",
    ],
)
def test_a_change_outside_the_definition_is_kept(checkout, addition):
    checkout.edit("common/time_layers.py", "class TimeAffine:", f"{addition}\nclass TimeAffine:")
    assert checkout.run(IMPORTS + GENERATE).stdout.endswith(" mine\n")


@pytest.mark.parametrize(
    "patch",
    [
        "LSTM.forward = lambda self: 'mine'",
        "from common.time_layers import LSTM as Cell\nsetattr(Cell, 'forward', lambda self: 'mine')",
        "import common.time_layers as layers\nlayers.LSTM.forward = lambda self: 'mine'",
        "sys.modules['common.time_layers'].sigmoid = lambda x: 'mine'",
        "from unittest import mock\nmock.patch('common.time_layers.sigmoid', lambda x: 'mine').start()",
        "import late_patch",
    ],
)
def test_a_patch_made_while_running_is_kept(checkout, patch):
    checkout.write("ch06/late_patch.py", "from common.time_layers import LSTM\nLSTM.forward = lambda self: 'mine'")
    done = checkout.run(IMPORTS + patch + "\n" + GENERATE)
    assert done.stdout.endswith(" mine\n") and "TimeLSTM" in done.stderr.partition("kept as written")[2]


def test_a_patch_that_cannot_be_foreseen_is_reported(checkout):
    done = checkout.run(IMPORTS + "for kind in [LSTM]: kind.forward = print")
    assert "LSTM was patched after it was replaced" in done.stderr


@pytest.mark.parametrize(("attribute", "replaced"), [("cache", WITHOUT_LSTM), ("params", ALL)])
def test_a_subclass_keeps_its_base_only_if_it_needs_the_insides(checkout, attribute, replaced):
    code = f"class Mine(LSTM):\n    def look(self): return self.{attribute}"
    assert checkout.run(IMPORTS + code + SHOW).stdout == replaced


def test_an_edit_that_looks_into_a_cache_keeps_its_owner(checkout):
    checkout.edit("common/time_layers.py", ".forward()", ".forward() + self.layers[0].cache[:0]")
    assert checkout.run(IMPORTS + SHOW + GENERATE).stdout == WITHOUT_LSTM + "Rnnlm TimeLSTM LSTM 0.5\n"


def test_another_array_library_keeps_what_uses_it(checkout):
    checkout.edit("common/np.py", "import numpy as np", "import numpy.ma as np")
    assert checkout.run(IMPORTS + SHOW).stdout == ALL.replace("relu ", "")


def test_an_edit_that_is_reloaded_takes_effect(checkout):
    reload = """
import importlib, pathlib, common.time_layers as layers
path = pathlib.Path(layers.__file__)
path.write_text(path.read_text().replace('"LSTM "', '"mine "'))
importlib.reload(layers)
"""
    assert checkout.run(IMPORTS + reload + GENERATE).stdout == "Rnnlm TimeLSTM mine 0.5\n"


@pytest.mark.parametrize("code", ["fastseq.install()" + IMPORTS, IMPORTS + "fastseq.install()\nfastseq.install()"])
def test_install_works_before_or_after_the_imports(checkout, code):
    done = checkout.python("-c", checkout.use_table + PRELUDE + "import fastseq\n" + code + SHOW)
    assert (done.stdout, done.stderr) == (ALL, "fastseq: replaced 7 of the book's definitions\n")


def test_the_notebook_extension_reads_each_cell(checkout):
    cells = ["%load_ext fastseq", PRELUDE + IMPORTS, SHOW, "LSTM.forward = lambda self: 'mine'", GENERATE]
    shell = "from IPython import InteractiveShell\nshell = InteractiveShell(ipython_dir='.')\n"
    done = checkout.python("-c", f"{checkout.use_table}{shell}for cell in {cells}: shell.run_cell(cell).raise_error()")
    assert done.stdout == ALL + "Rnnlm TimeLSTM mine\n"
    assert [line.count("LSTM") for line in done.stderr.splitlines()] == [0, 2]


def test_common_is_supplied_where_there_is_none(checkout):
    shutil.rmtree(checkout.root / "common")
    done = checkout.run(
        "from common import config\nfrom common.trainer import Trainer"
        + IMPORTS
        + SHOW
        + "print(np.pi, GPU, Affine, softmax)"
    )
    assert done.stdout.startswith(ALL + "3.141592653589793 False <class 'fastseq.")
    assert done.stderr == "fastseq: supplied the common package; replaced 2 of the book's definitions\n"


def test_a_readers_common_is_not_filled_in(checkout):
    checkout.write("ch06/script.py", PRELUDE + "import common.util")
    assert "No module named 'common.util'" in checkout.fastseq("run", "script.py").stderr


def test_a_file_of_chapter_7_finds_its_neighbour(checkout):
    checkout.write("ch07/seq2seq.py", "NAME = 'found'")
    checkout.write("ch07/peeky_seq2seq.py", "from seq2seq import NAME")
    assert checkout.run("from ch07.peeky_seq2seq import NAME\nprint(NAME)").stdout == "found\n"


@pytest.mark.parametrize(
    "code",
    [
        "def later(layer):\n    layer.cache = 1",
        "def later(module):\n    module.LSTM = 1",
        "def later(mock):\n    mock.patch.object(LSTM, 'forward')",
        "def later(mock):\n    mock.patch('common.time_layers.LSTM.forward')",
        "class Child(LSTM):\n    pass\nclass Grandchild(Child):\n    def peek(self):\n        return self.cache",
    ],
)
def test_code_that_may_later_reach_into_a_definition_keeps_it_from_the_start(checkout, code):
    assert checkout.run(IMPORTS + SHOW + code).stdout == WITHOUT_LSTM
