"""The stand-in is compared with the real CuPy, which imports without a GPU."""

import json
import re

import numpy as np
import pytest

from tests.cuda.stand_in import cupy as stand_in
from tests.helpers import ROOT, run_python

OWN_NAMES = (
    "CREATING ELEMENTWISE FUNCTIONS ON_ARRAYS SimpleNamespace arrays device_arrays_first guarded no_lists np raw"
)
OWN_NAMES += " strict unwrapped wrapped"
# CuPy answers each of these before it would touch the device. x is a (2, 3) array of float32.
REFUSED = [
    "x.flags.writeable",
    "x.setflags(write=False)",
    "x.ctypes",
    "x.resize(6)",
    "[1, 2][x[0, 0]]",
    "memoryview(x)",
    "hash(x)",
    "np.asarray(x)",
    "np.ones((2, 3)).__setitem__(..., x)",
    "x.__setitem__(..., np.ones((2, 3)))",
    "x.__setitem__(0, [1, 2, 3])",
    "x + [1, 2, 3]",
    "np.multiply((1, 2, 3), x)",
    "np.exp(x, where=True)",
    "x.max(initial=0)",
    "x.astype(np.float64, casting='safe')",
    "x.repeat(np.array([1, 2]), axis=0)",
    "cupy.argsort(x, kind='quicksort')",
    "cupy.ascontiguousarray([1.0])",
    "cupy.broadcast_to(1.0, (2,))",
    "cupy.dot(x, x.T, out=x[:, :2])",
    "cupy.zeros_like(x, subok=False)",
    "cupy.errstate",
    "len(x[0, 0])",
]
ANSWERED = [
    "x.base is None",
    "x.T.base is x",
    "x[1:][:, :2].base is x",
    "x[0, 0].base is x",
    "x.reshape(2, 3).base is x",
    "x.astype(np.float32, copy=False) is x",
    "cupy.ascontiguousarray(x) is x",
    "[part.base is x for part in cupy.split(x, 3, axis=1)]",
    "cupy.broadcast_to(x, (4, 2, 3)).strides",
    "x[:, 1:].data.ptr - x.data.ptr",
    "[(y.flags.c_contiguous, y.flags.f_contiguous) for y in (x, x.T, x[:1], x[:, :1], x[:, :0], x[None, None])]",
    "x.view(np.uint32).dtype, x.nbytes",
]


def outcomes(cupy, x):
    found = {}
    for code in REFUSED + ANSWERED:
        try:
            found[code] = repr(eval(code, {"cupy": cupy, "np": np, "x": x}))
        except (AttributeError, TypeError, ValueError):  # an attempt to use the device raises none of these
            found[code] = "refused"
    return found


def from_real_cupy(code):
    """Runs code that prints JSON in another process, where `cupy` is the real one."""
    done = run_python(code, check=False, PYTHONPATH=str(ROOT))
    if "No module named 'cupy'" in done.stderr:
        pytest.skip("CuPy is not installed")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_refuses_and_answers_as_cupy_does():
    expected = from_real_cupy("""
        import json, cupy
        from tests.cuda.test_stand_in import outcomes
        cupy.ndarray.__repr__ = object.__repr__  # NumPy prints the operands of a call that it refuses
        never_read = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 24, None, 0), 0)
        print(json.dumps(outcomes(cupy, cupy.ndarray((2, 3), "float32", never_read))))
    """)
    assert [code for code, outcome in expected.items() if outcome == "refused"] == REFUSED
    assert outcomes(stand_in, stand_in.zeros((2, 3), np.float32)) == expected


def test_it_has_no_name_or_keyword_that_cupy_lacks():
    names = [name for name in vars(stand_in) if name[0] != "_" and name not in OWN_NAMES.split()]
    wanted = {name: stand_in.FUNCTIONS.get(name, "") for name in names}
    for name in "add", "random", "cuda":
        wanted |= {f"{name}.{inner}": "" for inner in vars(getattr(stand_in, name))}
    wanted |= {f"cuda.runtime.{name}": "" for name in vars(stand_in.cuda.runtime)}
    wanted |= {f"cuda.MemoryPool.{name}": "" for name in vars(stand_in.get_default_memory_pool())}
    members = [name for name in vars(stand_in.ndarray) if name not in ("_host", "__module__", "__slots__")]
    wanted |= {f"ndarray.{name}": stand_in.arrays.METHODS.get(name, "") for name in members}
    found = from_real_cupy(f"""
        import inspect, json, operator, cupy
        def described(name):
            try:
                found = operator.attrgetter(name)(cupy)
            except AttributeError:
                return None
            return str(inspect.signature(found)) if inspect.isfunction(found) else str(found.__doc__).split("\\n")[0]
        print(json.dumps({{name: described(name) for name in {list(wanted)}}}))
    """)
    assert [name for name in wanted if found[name] is None] == []
    assert [(name, x) for name in wanted for x in wanted[name].split() if not re.search(rf"\b{x}\b", found[name])] == []


def test_new_arrays_are_in_c_order_and_a_race_between_repeated_indices_is_an_error():
    x = stand_in.arange(6.0).reshape(2, 3).T
    assert all(y.flags.c_contiguous and y.base is None for y in (x * 2, stand_in.exp(x), x[:, [1, 0]], x.copy()))
    assert x.astype(np.float32).flags.f_contiguous
    x[[0, 0]] = 1
    with pytest.raises(RuntimeError, match="repeated"):
        x[[0, 0]] = x[1:]
