"""The kernels compile for a GPU, and pass the table of op cases through the real launcher."""

import ctypes
import importlib
import inspect
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from fastseq.backends import reference
from fastseq.backends.contract import LEFT_TO_REFERENCE, OPS, AttentionProblem, Backend, Norm
from tests.backends import op_cases
from tests.backends.op_cases import DRAW, FUNCTIONS, Arrays, is_left_to_reference
from tests.backends.test_assembly import left_to_reference
from tests.backends.test_extremes import check_extremes, check_hidden_distances
from tests.backends.test_ops import assert_all_close
from tests.helpers import assert_same_bits

CASES = {  # compressed weights, and the KV cache that goes with them, are for the CPU only
    name: case
    for name, case in op_cases.CASES.items()
    if case.func is not op_cases.compressed_affine and not case.keywords.get("bfloat16")
}


class FromHost:
    """A backend for host arrays. Each goes to the device with its strides, and comes back after the op."""

    def __init__(self, cupy, name="cuda"):
        self.cupy, self.backend, self.sent = cupy, importlib.import_module(f"fastseq.backends.{name}"), []
        self.counts, self.waits = getattr(cupy, "_counts", {"waits": 0}), 0  # only the stand-in counts them

    def send(self, x):
        if isinstance(x, AttentionProblem):
            return x._replace(
                **{name: self.send(getattr(x, name)) for name in ("q", "k", "v", "mask", "bias", "distance_bias")}
            )
        if isinstance(x, list | Norm):
            return getattr(x, "_make", list)(map(self.send, x))
        if not isinstance(x, np.ndarray):
            return x
        for here, there in self.sent:
            if here is x:  # as for an op that works in place
                return there
        if x.size == 0 or x.ndim == 0:
            there = self.cupy.asarray(x)
        else:
            (low, high), rising = byte_bounds(x), x[tuple(slice(None, None, -1 if s < 0 else 1) for s in x.strides)]
            memory = self.cupy.asarray(as_strided(rising, ((high - low) // x.itemsize,), (x.itemsize,)))
            there = self.cupy.ndarray(x.shape, x.dtype, memory.data + (x.ctypes.data - low), x.strides)
        self.sent.append((x, there))
        return there

    def fetch(self, x):
        if isinstance(x, list):
            return list(map(self.fetch, x))
        return x if not isinstance(x, self.cupy.ndarray) else x.get() if x.ndim else float(x)

    def __getattr__(self, name):
        function = getattr(self.backend, name)
        signature = inspect.signature(function)

        def op(*args, **kwargs):
            named, self.sent = signature.bind(*args, **kwargs).arguments, []
            named = {key: x if key == "saved" else self.send(x) for key, x in named.items()}
            before = self.counts["waits"]
            result = function(**named)
            self.waits += self.counts["waits"] - before
            for here, there in self.sent:
                if here.flags.writeable:
                    here[...] = there.get()
            if name.endswith("attention_forward"):
                return result
            return tuple(map(self.fetch, result)) if isinstance(result, tuple) else self.fetch(result)

        return op


def check(cupy, case):
    assert_all_close(case(FromHost(cupy), Arrays(np.float32)), case(reference, Arrays(np.float64)))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.func is not op_cases.empty])
def test_an_op_case(cupy, request, name):
    needs_no_kernel = CASES[name].keywords.get("T") == 0 or CASES[name].func is op_cases.matmul  # that is all cuBLAS
    if not needs_no_kernel and not is_left_to_reference(CASES[name], "cuda"):
        request.getfixturevalue("launched")
    check(cupy, CASES[name])


@pytest.mark.parametrize("case", {case.func.__name__: case for case in reversed(CASES.values())}.values())
def test_the_reference_runs_on_the_device_too(cupy, case):
    results = case(FromHost(cupy, "reference"), Arrays(np.float32))
    assert_all_close(results, case(reference, Arrays(np.float64)))


def test_signatures_agree_with_the_contract(cupy):
    for op in OPS:
        wanted = list(inspect.signature(getattr(Backend, op)).parameters.values())[1:]
        assert list(inspect.signature(getattr(FromHost(cupy).backend, op)).parameters.values()) == wanted


def test_it_falls_back_only_where_the_contract_says_so(cupy):
    assert left_to_reference(FromHost(cupy).backend) == LEFT_TO_REFERENCE["cuda"]


def test_no_op_that_falls_back_waits_for_the_device(cupy, counts):
    cases = {
        (case.func, case.keywords.get("function")): case
        for case in reversed(CASES.values())
        if is_left_to_reference(case, "cuda")
    }
    assert len(cases) == len([name for name in LEFT_TO_REFERENCE["cuda"] if not name.endswith("_backward")])
    for case in cases.values():
        ops = FromHost(cupy)
        case(ops, Arrays(np.float32))
        assert ops.waits == 0, case


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_function_of_extreme_input(cupy, function):
    check_extremes(FromHost(cupy), function)


def test_the_bias_of_a_hidden_distance_has_no_effect(cupy, launched):
    check_hidden_distances(FromHost(cupy), 70)


def test_large_work_goes_in_blocks_and_in_strides_over_the_grid(cupy, launcher, launched, monkeypatch):
    monkeypatch.setattr("fastseq.backends.cuda.attention.BLOCK_SCORES", 1000)
    monkeypatch.setattr("fastseq.backends.cuda.loss.BLOCK_LOGITS", 3000)
    monkeypatch.setattr(launcher, "MOST_BLOCKS", 2)
    options = {"causal": True, "mask": "random", "bias": True, "dropout": DRAW}
    check(cupy, lambda *tools: op_cases.attention(*tools, 37, 40, **options))
    check(cupy, lambda *tools: op_cases.packed_attention(*tools, [30, 0, 7], [33, 2, 9], **options))
    check(cupy, lambda *tools: op_cases.affine_loss(*tools, 60, 9, 301, 0.1, 0.2, "F"))
    check(cupy, lambda *tools: op_cases.add_norm(*tools, 9, 300, draw=DRAW))
    assert launched.count("attention_softmax_backward") > 10 and launched.count("loss_backward") == 7
    options |= {"heads": 4, "kv_heads": 2, "L": 33, "window": 5}
    check(cupy, lambda *tools: op_cases.packed_attention(*tools, [30, 0, 7], [33, 2, 9], **options))
    check(cupy, partial(op_cases.cached_attention, R=3, S=100, heads=2, d=256, L=100))
    for frozen in "W", "b":
        check(cupy, partial(op_cases.affine_loss, R=60, D=9, V=301, bias=frozen != "b", frozen=frozen))


def test_cached_attention_has_a_block_for_every_32_keys_of_each_head(cupy, launcher, monkeypatch):
    def recording(name, usual=launcher._kernel):
        kernel, parameters = usual(name)
        return lambda grid, *others: (blocks.update({name: grid[0]}), kernel(grid, *others)), parameters

    blocks = {}
    monkeypatch.setattr(launcher, "_kernel", recording)
    check(cupy, partial(op_cases.cached_attention, R=1, S=2048, heads=9, kv_heads=3, d=64))
    assert blocks == {"attend_to_part": 9 * 64, "merge_parts": 9}


def test_dropout_draws_the_cpus_mask(cupy, launched):
    x = np.ones((300, 70), np.float32)
    assert_same_bits([FromHost(cupy).dropout(x, DRAW)], [reference.dropout(x, DRAW)])


def test_the_launcher_checks_what_cupy_would_not(cupy, launcher):
    x = cupy.zeros((4, 4), np.float32)
    for bad in x[:, :2], x.astype(np.float64), x.get():
        with pytest.raises(TypeError, match="x of the kernel scale: a C-ordered device array of float32"):
            launcher.launch("scale", 8, bad, 2.0)
    with pytest.raises(TypeError, match="takes 3 arguments, not 2"):
        launcher.launch("scale", 8, x)


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ("dgates[gate + H] = dcell * in", "dgates[gate + H] = dcell * f", "Not equal"),
        ("= value;\n    __syncthreads();", "= value;", "Not equal"),
        ("sum = block_sum(sum) / width,", "if (threadIdx.x) sum = block_sum(sum) / width,", "only some threads"),
    ],
    ids=["a wrong gate", "a missing barrier", "a divergent shuffle"],
)
def test_a_planted_fault_is_caught_on_the_host(cupy, counts, launcher, monkeypatch, good, bad, complaint):
    text = launcher.source()
    assert text.count(good) == 1
    module = cupy.RawModule(code=text.replace(good, bad), options=launcher.OPTIONS)
    monkeypatch.setattr(launcher, "_kernel", lambda name: (module.get_function(name), launcher.signatures(text)[name]))
    with pytest.raises((AssertionError, RuntimeError), match=complaint):
        check(
            cupy, lambda *tools: (*op_cases.add_norm(*tools, 4, 600), *op_cases.recurrent(*tools, "lstm", 2, 2, 2, 2))
        )


def compiled_by_nvrtc(text, options):
    """-> the machine code, and the compiler's messages"""
    folder = Path(pytest.importorskip("nvidia.cuda_nvrtc").__path__[0], "lib")
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    nvrtc, program = ctypes.CDLL(str(next(folder.glob("libnvrtc.so.*")))), ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None) == 0
    nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))

    def result(name):
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    return result("CUBIN"), result("ProgramLog").rstrip(b"\0").decode()


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_every_kernel_compiles_under_nvrtc(launcher, architecture):
    code, messages = compiled_by_nvrtc(launcher.source(), [*launcher.OPTIONS, f"-arch={architecture}"])
    names = launcher.signatures(launcher.source())
    assert messages == "" and len(names) == launcher.source().count("\nKERNEL ")
    assert [name for name in names if f".text.{name}\0".encode() not in code] == []


def test_a_planted_fault_is_caught_by_nvrtc(launcher):
    text = launcher.source().replace("top = LOWEST_FLOAT", "top = -INFINITY")  # which a host compiler accepts
    code, messages = compiled_by_nvrtc(text, [*launcher.OPTIONS, "-arch=sm_75"])
    assert not code and '"INFINITY" is undefined' in messages
