"""csrc/declarations.py, which restates the header for Cython."""

import runpy

import pytest

from tests.helpers import ROOT


def restated(folder, header):
    (folder / "api.h").write_text(header)
    runpy.run_path(str(ROOT / "csrc/declarations.py"))["write_pxd"](folder / "api.h", folder / "api.pxd")
    return (folder / "api.pxd").read_text().partition("nogil:\n")[2].splitlines()


def test_each_form_is_restated(tmp_path):
    header = """#include <stdbool.h>
    enum { MOST = 1 << 4, };
    typedef struct {
        const float *a, *b; /* two; {or} three */
        bool on;
    } pair;
    bool ready(void);
    """
    assert [line[4:] for line in restated(tmp_path, header)] == [
        "enum:",
        "    MOST",
        "ctypedef struct pair:",
        "    const float *a",
        "    const float *b",
        "    bint on",
        "bint ready()",
    ]


def test_another_form_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot restate: typedef void"):
        restated(tmp_path, "typedef void (*callback)(int);")
