"""Against what `transformers` computed (tools/record_pretrained.py), and what it has no word on."""

import numpy as np
import pytest

import fastseq
from tests.helpers import assert_close, assert_same_bits
from tests.models import catalog
from tests.models.catalog import FAMILIES, XS
from tests.models.test_pretrained import SAVED, assert_recorded_gradients, edited, recorded  # noqa: F401 (a fixture)


@pytest.mark.parametrize("name", ["t5", "t5_gated"])
def test_t5_gives_the_recorded_scores_loss_and_gradients(name, either_backend):
    model, r = fastseq.from_pretrained(SAVED / name), recorded(name)
    assert (model.output_layer is None) == (model.output_scale is not None) == (name == "t5")
    scored = r["labels"] >= 0
    scores = model.predict(r["ids"], r["targets"][:, :-1], r["mask"])
    assert_close(scores[scored], r["scores"][scored], 1e-5)
    assert_close(model.forward(r["ids"], r["targets"], train_flg=False), r["loss"])
    assert_recorded_gradients(model, r)

    decoding = model.start_decoding(r["ids"][:1])
    assert decoding.cache is not None
    steps = [decoding.step(r["targets"][:1, span]) for span in (slice(2), slice(2, 3), slice(3, 5), slice(5, 6))]
    assert_close(np.vstack(steps), r["scores"][0, [1, 2, 4, 5]], 1e-5)


@pytest.mark.parametrize("name", ["t5", "xlnet"])
def test_recomputing_gives_the_same_gradients(name, compiled):
    model, batch = FAMILIES[name].model(), FAMILIES[name].batch()
    expected = catalog.both_passes(model, batch)
    for layer in model.named_layers().values():
        if hasattr(layer, "recompute"):
            layer.recompute = True
    for _ in range(2):
        for found, wanted in zip(catalog.both_passes(model, batch), expected, strict=True):
            assert_close(found, wanted)


def test_a_t5s_mask_may_leave_out_either_end_but_not_the_middle():
    model = fastseq.from_pretrained(SAVED / "t5")
    assert_close(model.predict([[3, 4, 5, 6]], [[0]], [[0, 1, 1, 0]]), model.predict([[4, 5]], [[0]]))
    with pytest.raises(ValueError, match="mask has a gap"):
        model.predict([[3, 4, 5]], [[0]], [[1, 0, 1]])


def test_t5_loads_quantised_as_it_would_be_quantised(compiled):
    model = fastseq.from_pretrained(SAVED / "t5_gated")
    fastseq.quantize(model, "int8")
    loaded = fastseq.from_pretrained(SAVED / "t5_gated", weights="int8")
    assert_same_bits([loaded.predict(XS, XS)], [model.predict(XS, XS)])


def test_xlnets_query_stream_over_a_memory_gives_the_recorded_scores_loss_and_gradients(either_backend):
    model, r = fastseq.from_pretrained(SAVED / "xlnet_masked"), recorded("xlnet_masked")
    model.mem_len = 4
    model.encode(r["ids"][:, ::-1])
    state = model.get_state()
    scores = model.predict(r["ids"], r["mask"], r["types"], r["order"])
    assert_close(scores[r["order"] > 0], np.vstack(r["scores"]), 1e-5)
    assert not scores[r["order"] == 0].any()
    model.set_state(state)
    assert_close(model.forward(r["ids"], r["ids"], r["mask"], r["types"], False, r["order"]), r["loss"])
    assert_recorded_gradients(model, r)


@pytest.mark.parametrize("name", ["xlnet_sequence", "xlnet_token"])
def test_xlnets_heads_give_the_recorded_scores_loss_and_gradients(name, either_backend):
    model, r = fastseq.from_pretrained(SAVED / name), recorded(name)
    real = slice(None) if name.endswith("sequence") else r["real"]
    assert_close(model.predict(r["ids"], r["mask"], r["types"])[real], r["scores"][real], 1e-5)
    assert_close(model.forward(r["ids"], r["labels"], r["mask"], r["types"], train_flg=False), r["loss"])
    assert_recorded_gradients(model, r)


def test_a_target_never_sees_itself_or_a_later_one(compiled):
    model = FAMILIES["xlnet"].model()
    order = [[2, 1, 4, 3]]
    before, after = (model.predict([ids], order=order)[0] for ids in ([1, 2, 3, 4], [5, 2, 3, 4]))
    assert (before == after).all(axis=1).tolist() == [True, True, False, False]


def test_padding_has_no_effect_through_xlnets_memory(compiled):
    found = []
    for padding in 0, 3:
        model = FAMILIES["xlnet"].model(mem_len=3)
        model.encode([[1, padding, 2]], [[1, 0, 1]])
        found.append(model.encode([[4, 5]]))
    model.reset_state()
    assert_same_bits(found[:1], found[1:])
    assert not np.allclose(found[0], model.encode([[4, 5]]))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("t5", "feed_forward_proj", "gated-tanh"),
        ("t5", "architectures", ["T5EncoderModel"]),
        ("xlnet_masked", "attn_type", "uni"),
        ("xlnet_masked", "bi_data", True),
        ("xlnet_sequence", "summary_type", "mean"),
    ],
)
def test_what_would_change_the_arithmetic_is_refused(edited, name, key, value):  # noqa: F811
    with pytest.raises(ValueError, match=key):
        edited(name, **{key: value})


@pytest.mark.parametrize(
    ("two_way", "edges"),
    [
        (True, [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]),
        (False, [*range(1, 17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]),
    ],
)
def test_t5s_buckets_begin_where_those_of_transformers_do(two_way, edges):
    buckets = fastseq.BucketBias(np.arange(32.0)[:, None], two_way=two_way).forward(-np.arange(999))[0]
    assert (np.flatnonzero(np.diff(buckets)) + 1).tolist() == edges
