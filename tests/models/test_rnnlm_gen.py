import numpy as np
import pytest

from fastseq import BetterRnnlmGen, RnnlmGen


@pytest.fixture(params=[RnnlmGen, BetterRnnlmGen])
def model(request):
    return request.param(6, 4, 4)


def test_generation_gives_plain_ints_and_skips(model, compiled):
    words = model.generate(np.int64(0), np.array([0, 1]), 50)
    assert len(words) == 50 and {type(word) for word in words} == {int}
    assert words[0] == 0 and set(words[1:]) == {2, 3, 4, 5}


def test_a_state_can_be_put_back(model, compiled):
    model.predict([[1, 2]])
    state, scores = model.get_state(), model.predict([[3]])
    assert (model.predict([[3]]) != scores).any()
    model.set_state(state)
    assert (model.predict([[3]]) == scores).all()


def test_generation_ends_even_if_the_model_wants_only_skipped_words(model, compiled):
    model.params[-1][0] = 500
    assert 0 not in model.generate(1, [0], 3)
    with pytest.raises(ValueError, match="skip_ids holds every word"):
        model.generate(1, range(6), 3)
