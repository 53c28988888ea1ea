import re

from tests.helpers import ROOT

NOT_OPS = {"fs_has_bf16", "fs_uses_bf16", "fs_want_bf16", "fs_idle_memory"}
NOT_OPS |= {"fs_set_cache_bytes", "fs_begin_trace", "fs_end_trace"}


def called_or_declared(pattern):
    return {name for path in ROOT.glob(pattern) for name in re.findall(r"\b(fs_\w+)\(", path.read_text("utf-8"))}


def test_every_op_has_a_c_case():
    assert called_or_declared("csrc/fastseq.h") - called_or_declared("tests/c/*.c") == NOT_OPS
