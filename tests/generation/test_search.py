from itertools import product

import numpy as np
import pytest

import fastseq
from fastseq import beam_search, greedy_search
from fastseq.generation import beam, search
from tests.helpers import lively
from tests.models.catalog import SIZES

START, END, A, B = range(4)


class Scripted:
    """A model whose chances for the next id are a function of the source's first id and the ids so far."""

    def __init__(self, chances):
        self.chances, self.rows_at_each_step = chances, []

    def start_decoding(self, xs, lengths=None):
        self.paths = [(row[0],) for row in xs.tolist()]
        return self

    def step(self, ids):
        self.paths = [(*path, i) for path, i in zip(self.paths, ids.tolist(), strict=True)]
        self.rows_at_each_step.append(len(ids))
        with np.errstate(divide="ignore"):
            return np.log([self.chances(path[0], path[2:]) for path in self.paths]).astype(np.float32)

    def select(self, rows):
        self.paths = [self.paths[row] for row in rows]


def test_a_longer_hypothesis_beats_an_early_end(either_backend):
    model = Scripted(lambda _, ids: {(): [0, 0.55, 0.45, 0], (A,): [0, 0, 0, 1]}.get(ids, [0, 1, 0, 0]))
    ((best,),) = beam_search(model, [[0]], START, END, 10, beam_size=2)
    assert best == ([A, B, END], pytest.approx(np.log(0.45) / 3))
    assert beam_search(model, [[0]], START, END, 10, beam_size=2, length_penalty=0)[0][0].ids == [END]


def test_the_n_best_are_distinct_end_once_and_score_as_they_rescore(either_backend):
    chances = [0, 0.9, 0.06, 0.04]
    (found,) = beam_search(Scripted(lambda *_: chances), [[0]], START, END, 10, beam_size=3, n_best=3)
    assert [best.ids for best in found] == [[END], [A, END], [B, END]]
    for ids, score in found:
        assert score == pytest.approx(np.log(np.take(chances, ids)).mean(), rel=1e-5)


@pytest.mark.parametrize("penalty", [0, 0.6, 2])
def test_a_beam_wide_enough_for_everything_finds_the_true_best(penalty, compiled):
    def chances(source, ids):
        return np.random.default_rng([source, len(ids), *ids]).dirichlet(np.ones(4))

    found = beam_search(
        Scripted(chances), [[0], [1], [2]], START, END, 4, beam_size=110, n_best=5, length_penalty=penalty
    )
    paths = [ids for n in range(1, 5) for ids in product(range(4), repeat=n) if END not in ids[:-1]]
    for source, best in enumerate(found):
        scores = {
            ids: sum(np.log(chances(source, ids[:t])[i]) for t, i in enumerate(ids)) / len(ids) ** penalty
            for ids in paths
            if ids[-1] == END or len(ids) == 4
        }
        assert [tuple(each.ids) for each in best] == sorted(scores, key=scores.get, reverse=True)[:5]


@pytest.mark.parametrize(("horizon", "wins"), [(None, True), (1.5, False), (40, True)])
def test_a_horizon_gives_up_on_what_only_a_far_end_could_save(horizon, wins, compiled):
    def chances(_, ids):
        return [0, 0.8, 0.1, 0.1] if not ids else [0, 0, 1, 0] if len(ids) < 30 else [0, 1, 0, 0]

    ((best,),) = beam_search(Scripted(chances), [[0]], START, END, 50, beam_size=2, horizon=horizon)
    assert best.ids == ([A] * 30 + [END] if wins else [END])


def test_the_ending_of_transformers_stops_once_a_beam_of_better_ones_has_finished(compiled):
    def chances(_, ids):
        if B in ids:
            return [0, 0, 0, 1] if len(ids) < 30 else [0, 1, 0, 0]
        return [0, 1, 0, 0] if ids else [0, 0.5, 0.45, 0.05]

    def best(beam_size, **options):
        return beam_search(Scripted(chances), [[0]], START, END, 50, beam_size=beam_size, **options)[0][0].ids

    assert best(2, ending="transformers") == [A, END]
    assert best(2) == best(3, ending="transformers") == [B] * 30 + [END]
    with pytest.raises(ValueError, match="horizon is for"):
        best(2, ending="transformers", horizon=2)


def test_the_nearest_horizon_still_looks_past_an_early_end(compiled):
    model = Scripted(lambda _, ids: {(): [0, 0.7, 0.3, 0], (A,) * 7: [0, 1, 0, 0]}.get(ids, [0, 0, 1, 0]))
    assert beam_search(model, [[0]], START, END, 50, beam_size=2, horizon=1)[0][0].ids == [A] * 7 + [END]


@pytest.mark.parametrize("beam_size", [2, 30])
def test_a_skipped_ids_chance_goes_to_no_other(beam_size, either_backend):
    model = Scripted(lambda _, ids: {(): [0, 0, 0.6, 0.4], (A,): [0.99, 0.01, 0, 0]}.get(ids, [0, 1, 0, 0]))
    ((best,),) = beam_search(model, [[0]], START, END, 5, beam_size=beam_size, length_penalty=0, skip_ids=[START])
    assert best == ([B, END], pytest.approx(np.log(0.4)))


def test_a_wide_beam_ranks_few_candidates_a_row_and_finds_what_a_full_ranking_does(monkeypatch, compiled):
    model, xs = lively(fastseq.Transformer(300, **SIZES)), np.random.randint(2, 300, (3, 4))
    options = {"beam_size": 60, "n_best": 20, "skip_ids": [START]}
    with monkeypatch.context() as patch:
        patch.setattr(search.Search, "likeliest", None)  # which would rank a beam's worth in each row
        wide = beam_search(model, xs, START, END, 5, **options)
    monkeypatch.setattr(beam, "WIDE_BEAM", 1000)
    for found, expected in zip(wide, beam_search(model, xs, START, END, 5, **options), strict=True):
        assert found == [(ids, pytest.approx(score, rel=1e-4)) for ids, score in expected]


def test_ragged_sources_are_named():
    with pytest.raises(TypeError, match="xs has rows of different lengths"):
        greedy_search(fastseq.Transformer(9, **SIZES), [[2, 3], [2]], START, END, 3)


def test_finished_sources_leave_the_batch(compiled):
    model = Scripted(lambda source, ids: [0, 1, 0, 0] if len(ids) == source else [0, 0, 1, 0])
    expected = [[A, A, END], [END], [A, A, A, A]]
    assert greedy_search(model, [[2], [0], [9]], START, END, 4) == expected
    assert [best.ids for (best,) in beam_search(model, [[2], [0], [9]], START, END, 4, beam_size=2)] == expected
    assert model.rows_at_each_step == [3, 2, 2, 1] * 2


def test_skipped_ids_are_never_chosen(compiled):
    model = Scripted(lambda *_: [0.5, 0.1, 0.25, 0.15])
    assert greedy_search(model, [[0], [0]], START, END, [1, 2], skip_ids=[START, A]) == [[B], [B, B]]


@pytest.mark.parametrize("kind", ["Seq2seq", "PeekySeq2seq", "AttentionSeq2seq", "Transformer"])
def test_every_model_searches_a_batch_as_it_does_each_source(kind, compiled):
    if kind == "Transformer":
        model = fastseq.Transformer(7, d_model=8, n_heads=2, n_layers=1, d_ff=8, label_smoothing=0)
    else:
        model = getattr(fastseq, kind)(7, 3, 5)
    for param in model.params:
        param += 0.7 * np.random.standard_normal(param.shape)
    xs, lengths = np.random.randint(0, 7, (6, 4)), [4, 1, 2, 3, 4, 2]
    found = beam_search(model, xs, START, END, 6, beam_size=3, n_best=2, lengths=lengths)
    greedy = greedy_search(model, xs, START, END, 6, lengths=lengths)
    for n, length in enumerate(lengths):
        source = xs[[n], :length]
        (alone,) = beam_search(model, source, START, END, 6, beam_size=3, n_best=2)
        assert [best.ids for best in found[n]] == [best.ids for best in alone]
        assert greedy[n] == model.generate(source, START, 6)[: len(greedy[n])]
        for ids, score in found[n]:
            options = {"train_flg": False} if kind == "Transformer" else {}
            assert score == pytest.approx(-model.forward(source, [[START, *ids]], **options), rel=1e-4)
    assert beam_search(model, xs[:0], START, END, 6) == greedy_search(model, xs[:0], START, END, 6) == []


def test_the_transformer_skips_ids_and_names_bad_scores(either_backend):
    model, xs = fastseq.Transformer(7, d_model=8, n_heads=2, n_layers=1, d_ff=8), np.random.randint(0, 7, (6, 4))
    assert greedy_search(model, xs, START, END, 3, skip_ids=[0, 1, 2, 3, 4, 6]) == [[5] * 3] * 6
    with pytest.raises(IndexError, match="skip_ids holds id 7"):
        greedy_search(model, xs, START, END, 3, skip_ids=[7])
    with np.errstate(invalid="ignore"), pytest.raises(FloatingPointError, match="leaves no token"):
        greedy_search(model, xs, START, END, 3, skip_ids=range(7))
    model.params[0][6] = np.nan
    with pytest.raises(FloatingPointError, match="hold NaN"):
        greedy_search(model, xs % 6, START, END, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 0}, "beam_size must be at least 1"),
        ({"beam_size": 10**9}, "beam_size must be at most"),
        ({"n_best": 5}, "cannot be more than beam_size"),
        ({"length_penalty": -1}, "length_penalty"),
        ({"horizon": 0.5}, "horizon"),
        ({"max_length": 0}, "max_length must be from 1"),
        ({"end_id": 4}, "end_id holds id 4"),
        ({"skip_ids": range(4)}, "leaves no token"),
        ({"model": fastseq.Sigmoid()}, "start_decoding"),
    ],
)
def test_bad_input_is_named(options, message):
    good = {"model": Scripted(lambda *_: [0.25] * 4), "xs": [[0]], "start_id": START, "end_id": END, "max_length": 3}
    with pytest.raises((TypeError, ValueError, IndexError, FloatingPointError), match=message):
        beam_search(**good | options)


def test_a_wrapper_around_the_transformers_step_is_obeyed():
    model = fastseq.Transformer(7, d_model=8, n_heads=2, n_layers=1, d_ff=8)

    class OnlySix:
        def start_decoding(self, xs, lengths):
            self.inner = model.start_decoding(xs, lengths)
            return self

        def step(self, ids):
            return self.inner.step(ids) - 1000 * (np.arange(7, dtype=np.float32) != 6)

        def __getattr__(self, name):
            return getattr(self.inner, name)

    model.params[0][6] = 0  # so that the model alone would not choose it
    assert (
        greedy_search(OnlySix(), [[2, 3]], START, END, 3) == [[6] * 3] != greedy_search(model, [[2, 3]], START, END, 3)
    )
