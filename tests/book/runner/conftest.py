"""A miniature stand-in for a reader's checkout, with the book's names and the same kinds of dependency.

Its fingerprints take the place of the book's in the process that runs it. Its own layers give the strings of their
names, so that a test can tell whose code ran.
"""

import ast
import json
import subprocess
import sys
import textwrap

import pytest

from fastseq.book.runner.fingerprints import MODULE_OF, fingerprint

FILES = {
    "common/__init__.py": "",
    "common/config.py": "GPU = False",
    "common/np.py": "import numpy as np\nfrom common.config import GPU",
    "common/functions.py": """
        from common.np import *

        def sigmoid(x):
            return "sigmoid"

        def relu(x):
            return np.str_("relu")
    """,
    "common/time_layers.py": """
        from common.np import *
        from common.functions import sigmoid

        class TimeLSTM:
            def forward(self):
                self.layers = [LSTM()]
                return "TimeLSTM " + self.layers[0].forward()

        class LSTM:
            def forward(self):
                self.cache = self.params = "LSTM " + str(sigmoid(0))
                return self.cache

        class TimeAffine:
            def forward(self):
                return "TimeAffine"
    """,
    "ch06/rnnlm.py": """
        from common.time_layers import *

        class Rnnlm:
            def forward(self):
                return "Rnnlm " + TimeLSTM().forward()
    """,
    "ch07/rnnlm_gen.py": """
        from ch06.rnnlm import Rnnlm

        class RnnlmGen(Rnnlm):
            def generate(self):
                return self.forward()
    """,
}
PRELUDE = "import sys\nsys.path.append('..')\n"
USE_TABLE = """
import pathlib, sys
from fastseq.book.runner import fingerprints
fingerprints.FINGERPRINTS_FILE = pathlib.Path({table!r})
"""


class Checkout:
    def __init__(self, root):
        self.root, table = root, {name: {} for name in MODULE_OF}
        for name, code in FILES.items():
            for node in ast.parse(self.write(name, code)).body:
                if hasattr(node, "name"):
                    table[node.name]["japanese"] = fingerprint(node)
        self.write("table.json", json.dumps(table))
        self.use_table = USE_TABLE.format(table=str(root / "table.json"))

    def write(self, name, code):
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text(code := textwrap.dedent(code).lstrip("\n") + "\n", encoding="utf-8")
        return code

    def edit(self, name, old, new):
        code = (self.root / name).read_text(encoding="utf-8")
        assert old in code
        (self.root / name).write_text(code.replace(old, new), encoding="utf-8")

    def python(self, *arguments):
        command = [sys.executable, "-B", *arguments]
        return subprocess.run(command, cwd=self.root / "ch06", capture_output=True, encoding="utf-8", timeout=120)

    def fastseq(self, *arguments):
        return self.python("-c", self.use_table + "import fastseq.cli\nsys.exit(fastseq.cli.main())", *arguments)

    def run(self, code, *options):
        """Runs a script of chapter 6 that must succeed."""
        self.write("ch06/script.py", PRELUDE + textwrap.dedent(code))
        done = self.fastseq("run", *options, "script.py")
        assert done.returncode == 0, done.stderr
        return done


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)
