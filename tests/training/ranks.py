"""Runs `fit` alone or under mpiexec, and pickles each rank's outcome. The argument is JSON."""

import json
import os
import pickle
import signal
import sys

import numpy as np

import fastseq
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.training.process_group import launched_comm
from tests.training import small
from tests.training.test_fit import BATCHES, Model

TEXT = fastseq.TextBatches(np.arange(530) ** 2 % 13, 4, 8)  # 17 batches


def main(out, plan, dropout=0.0, stateful=False, fault=None, resume=False, gpu=False):
    comm, threads = launched_comm(), set()
    rank = comm.rank if comm else 0

    def before(calls):
        threads.add(fastseq.get_num_threads())
        if rank == 1 and calls == 7 and fault:
            if fault == "raise":
                raise RuntimeError("a fault on one rank")
            os.kill(os.getpid(), getattr(signal, fault))

    model, batches = (fastseq.BetterRnnlm(13, 8, 8, dropout), TEXT) if stateful else (Model(before, dropout), BATCHES)
    model.params[0] += rank  # only rank 0's weights count
    with open(f"{out}.pids", "a") as file:
        print(os.getpid(), file=file)
    options = {"valid": batches, "out": out, "resume": resume, "comm": comm}
    optimizer, plan = fastseq.AdamW(0.01, eps=1e-5), fastseq.TrainingPlan(**plan)
    result = fastseq.fit(fastseq.to_gpu(model) if gpu else model, optimizer, batches, plan, **options)
    assert gpu or kernels.call_count()
    with open(f"{out}.{rank}", "wb") as file:
        pickle.dump((fastseq.to_cpu(model).params, result, threads), file)


def open_fit(out, plan, stop=None, resume=False):
    """Frozen weights, an optimizer in the book's style, streams, a metric, and a callback that stops one rank."""
    comm = launched_comm()
    rank, last_rank = (comm.rank, comm.size - 1) if comm else (0, 0)
    model = small.Net("body.W")
    model.params[0] += rank  # only rank 0's weights count, frozen or not

    def batches(epoch):
        return ((x + np.random.randn(*x.shape).astype("f"), t) for x, t in [*small.BATCHES, small.BATCHES[0]])

    options = {
        "valid": batches,
        "metrics": {"rank": lambda _: rank},
        "callback": lambda record, _: rank == last_rank and record["step"] == stop,
    }
    result = small.train(
        model, small.BookMomentum(), batches, plan, out=out, resume=resume, comm=comm, progress=True, **options
    )
    with open(f"{out}.{rank}", "wb") as file:
        pickle.dump((list(model.params), result, set()), file)


if __name__ == "__main__":
    np.random.seed(0)
    arguments = json.loads(sys.argv[1])
    (open_fit if arguments.pop("open", False) else main)(**arguments)
