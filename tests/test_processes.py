"""Models among threads and processes, as copies, and when the process is stopped or runs out of memory."""

import copy
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import fastseq
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.optim.ties import find_ties
from tests.helpers import assert_same_bits, normal, run_python

V, SIZES = 300, {"d_model": 48, "n_heads": 2, "n_layers": 1, "d_ff": 96, "dropout": 0.0}
IDS = np.random.default_rng(0).integers(0, V, (8, 20))


class OwnTiedModel(fastseq.BaseModel):
    def __init__(self):
        W = normal(V, 48)
        self.embed, self.loss = fastseq.TimeEmbedding(W), fastseq.TimeAffineSoftmaxWithLoss(W.T, normal(V))
        self.params, self.grads = self.embed.params + self.loss.params, self.embed.grads + self.loss.grads

    def forward(self, xs, ts):
        return self.loss.forward(self.embed.forward(xs), ts)

    def backward(self):
        self.embed.backward(self.loss.backward())


MODELS = {
    "BetterRnnlm": partial(fastseq.BetterRnnlm, V, 48, 48, 0.0),
    "AttentionSeq2seq": partial(fastseq.AttentionSeq2seq, V, 16, 48),
    "Transformer": partial(fastseq.Transformer, V, **SIZES),
    "TransformerXL": partial(fastseq.TransformerXL, V, **SIZES),
    "GPT": partial(fastseq.GPT, V, max_len=20, **SIZES),
    "Bert": partial(fastseq.Bert, V, max_len=20, **SIZES),
    "own": OwnTiedModel,
}


def trained(model):
    optimizer, calls = fastseq.Adam(), kernels.call_count()
    for _ in range(5):
        model.forward(IDS, IDS[::-1])
        model.backward()
        optimizer.update(*fastseq.remove_duplicate(model.params, model.grads))
    assert kernels.call_count() > calls
    return model


def through_pickle(protocol):
    return lambda model: pickle.loads(pickle.dumps(model, protocol))


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle(4), through_pickle(5)])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_copy_keeps_its_ties_and_trains_alike(make, clone):
    model = trained(make())
    other = clone(model)
    assert find_ties(other.params) == find_ties(model.params)
    assert not any(map(np.shares_memory, other.params, model.params))
    assert_same_bits(trained(other).params, trained(model).params)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize("way", ["threads", "fork", "spawn"])
def test_models_train_side_by_side_as_they_do_alone(way):
    if way != "threads" and way not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {way}")
    fastseq.set_num_threads(2)
    models = [make() for make in MODELS.values()]
    expected = [trained(copy.deepcopy(model)) for model in models]
    with ThreadPoolExecutor(4) if way == "threads" else multiprocessing.get_context(way).Pool(2) as pool:
        for model, wanted in zip(pool.map(trained, models), expected, strict=True):
            assert_same_bits(model.params, wanted.params)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_failed_allocation_is_a_memory_error_and_the_model_lives_on():
    code = """
        import os, resource, numpy as np, fastseq
        ids = np.ones((64, 50), int)
        for model in fastseq.Rnnlm(3000, 64, 300), fastseq.Transformer(3000, d_model=64, n_layers=1, dropout=0):
            step = lambda: (getattr(model, "reset_state", int)(), model.forward(ids, ids), model.backward())[1]
            losses, failures = set(), 0
            for megabytes in range(1, 400, 3):
                size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
                resource.setrlimit(resource.RLIMIT_AS, (size + (megabytes << 20), -1))
                try:
                    losses.add(step())
                    break
                except MemoryError:
                    failures += 1
                finally:
                    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            print(failures > 0, losses == {step()})
    """
    assert run_python(code).stdout.split() == ["True"] * 4


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_ctrl_c_stops_a_plain_training_loop():
    code = """
        import os, signal, threading, numpy as np, fastseq
        model, ids = fastseq.Rnnlm(), np.ones((20, 35), int)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            model.forward(ids, ids), model.backward()
    """
    assert run_python(code, check=False).stderr.endswith("KeyboardInterrupt\n")
