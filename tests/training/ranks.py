"""Runs `fit` alone or under mpiexec, and pickles each rank's outcome. The argument is JSON."""

import json
import os
import pickle
import signal
import sys

import numpy as np

import fastseq
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.training.team import launched_comm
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
    model.params[0] += rank  # only the leader's weights count
    with open(f"{out}.pids", "a") as file:
        print(os.getpid(), file=file)
    options = {"valid": batches, "out": out, "resume": resume, "comm": comm}
    optimizer, plan = fastseq.AdamW(0.01, eps=1e-5), fastseq.TrainingPlan(**plan)
    result = fastseq.fit(fastseq.to_gpu(model) if gpu else model, optimizer, batches, plan, **options)
    assert gpu or kernels.call_count()
    with open(f"{out}.{rank}", "wb") as file:
        pickle.dump((fastseq.to_cpu(model).params, result, threads), file)


if __name__ == "__main__":
    np.random.seed(0)
    main(**json.loads(sys.argv[1]))
