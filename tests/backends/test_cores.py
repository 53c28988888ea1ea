"""Readiness for more cores than the test machine has."""

import numpy as np
import pytest

import fastseq
from fastseq.backends.cpu import topology
from tests.helpers import assert_same_bits
from tools import simulate_cores


@pytest.mark.parametrize("name", ["rnnlm", "better_rnnlm", "transformer", "decoding"])
def test_every_large_job_has_two_tasks_a_thread(name, compiled):
    """A job's size is its op's estimate, not a time. Jobs that are alike count together."""
    step = simulate_cores.step_of(name)
    for threads in 8, 16:
        jobs = simulate_cores.traced(step, threads).jobs
        whole = sum(job.cycles for job in jobs)
        large = [same for same in simulate_cores.alike(jobs) if sum(job.cycles for job in same) > 0.02 * whole]
        assert sum(job.cycles for same in large for job in same) > 0.7 * whole
        for job, *_ in large:
            assert job.threads >= 8 and len(job.seconds) >= 2 * job.threads


def test_the_replay_deals_tasks_as_the_pool_does():
    def dealt(threads, *seconds):
        return simulate_cores.dealt(simulate_cores.Job(0, 0, threads, np.array(seconds)))

    assert (dealt(1, 1, 2, 3), dealt(4, 5, 1), dealt(2, 4, 1, 1, 1), dealt(2, 1, 1, 1, 4)) == (6, 5, 4, 5)


def steps(make, inputs, threads):
    fastseq.set_num_threads(threads)
    np.random.seed(0)
    model = make()
    optimizer = fastseq.Muon(model) if isinstance(model, fastseq.Transformer) else fastseq.Adam()
    for _ in range(2):
        loss = model.forward(*inputs)
        model.backward()
        params, grads = model.trainable()
        fastseq.clip_grads(grads, 0.1)
        optimizer.update(params, grads)
    found = fastseq.beam_search(model, inputs[0][:2], 0, 1, 3) if isinstance(model, fastseq.Transformer) else []
    return [loss, *model.params, [best.score for (best,) in found]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: fastseq.Rnnlm(4500, 40, 40),
        lambda: fastseq.BetterRnnlm(500, 270, 270),
        lambda: fastseq.Transformer(13_000, d_model=64, n_heads=4, n_layers=1, d_ff=200),
    ],
)
def test_a_whole_step_has_the_same_bits_at_any_thread_count(make, compiled):
    inputs = np.random.randint(0, 500, (2, 20, 12))
    alone = steps(make, inputs, 1)
    for threads in 2, 5, 16, 64:
        assert_same_bits(steps(make, inputs, threads), alone)


def test_cores_and_caches_of_a_laptop_with_two_kinds(tmp_path):
    """Two cores with two threads and 1,280 KiB each, and four that share 2,048."""
    for cpu, (siblings, sharing, size) in enumerate(
        [("0,2", "0,2", 1280), ("1,3", "1,3", 1280)] * 2 + [(str(i), "4-7", 2048) for i in range(4, 8)]
    ):
        files = {
            "shared_cpu_list": sharing,
            "size": f"{size}K",
            "level": 2,
            "../../topology/thread_siblings_list": siblings,
        }
        for name in "cache/index2", "topology":
            (tmp_path / f"cpu{cpu}" / name).mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / f"cpu{cpu}/cache/index2" / name).write_text(f"{text}\n")
    assert topology.physical_cores(range(8), tmp_path) == {0, 1, 4, 5, 6, 7}
    assert topology.physical_cores({1, 2, 3}, tmp_path) == {1, 2}
    shares = [topology.cache_share(cores, tmp_path) >> 10 for cores in ({0, 1}, {0, 4, 5}, {0, 1, 4, 5, 6, 7})]
    assert shares == [1280, 1024, 512]
    assert topology.physical_cores({0, 1}, tmp_path / "absent") == {0, 1}
    assert topology.cache_share({0}, tmp_path / "absent") is None
