import copy
import pickle

import numpy as np
import pytest

import fastseq
from fastseq import Transformer
from tests.helpers import assert_close, assert_same_bits, normal
from tests.models import plain_transformer as plain

SIZES = {"d_model": 24, "n_heads": 3, "n_layers": 2, "d_ff": 40, "dropout": 0.0}
XS = np.array([[1, 2, 3, 4, 10], [4, 0, -1, -1, -1], [2, 2, 6, 0, -1]])
TS = np.array([[6, 1, 2, -1], [6, 0, 8, 3], [6, 5, -1, -1]])
VARIANTS = [
    {},
    {"pre_norm": True, "activation": "gelu"},
    {"tgt_vocab_size": 9, "activation": "gelu_tanh", "label_smoothing": 0.0},
    {"tgt_vocab_size": 13, "pre_norm": True, "activation": "swish"},
]


def lively(vocab_size=11, **options):
    """With biases and norms away from their neutral starts."""
    model = Transformer(vocab_size, **SIZES | options)
    for param in model.params:
        param += 0.2 * normal(*param.shape)
    return model


def both_passes(model, xs, ts):
    loss = model.forward(xs, ts)
    model.backward()
    return [loss, *(grad.copy() for grad in model.grads)]


def plain_loss(params, options):
    wiring = {key: value for key, value in options.items() if key in ("pre_norm", "activation")}
    wiring |= {"n_layers": 2, "n_heads": 3, "tables": 1 + ("tgt_vocab_size" in options)}
    smoothing, losses = options.get("label_smoothing", 0.1), []
    for source, target in zip(XS, TS, strict=True):
        source, target = source[source >= 0], target[target >= 0]
        logs = plain.log_softmax(plain.scores(params, source, target[:-1], **wiring))
        losses += [-(1 - smoothing) * row[t] - smoothing * row.mean() for row, t in zip(logs, target[1:], strict=True)]
    return np.mean(losses)


@pytest.mark.parametrize("options", VARIANTS)
def test_the_loss_and_its_gradients_follow_the_papers_equations(options, either_backend):
    model = lively(**options)
    loss, *grads = both_passes(model, XS, TS)
    params = [param.astype(np.float64) for param in model.params]
    assert_close(loss, plain_loss(params, options))
    for i, grad in enumerate(grads):  # along one random direction for each array
        direction = normal(*grad.shape, dtype=np.float64)
        up, down = (
            plain_loss([*params[:i], params[i] + h * direction, *params[i + 1 :]], options) for h in (1e-7, -1e-7)
        )
        assert_close(np.sum(grad * direction), (up - down) / 2e-7, 1e-4)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("options", VARIANTS)
def test_it_matches_pytorchs_layers(options, padded, compiled):
    torch = pytest.importorskip("torch")
    from benchmarks.torch_transformer import TorchTransformer

    sizes = SIZES | {"d_model": 96, "d_ff": 200} | options
    model, other = Transformer(11, **sizes), TorchTransformer(11, **sizes)
    for param in model.params:
        param += 0.05 * normal(*param.shape)
    other.take(model.params)
    xs, ts = np.random.randint(0, 9, (6, 70)), np.random.randint(0, 9, (6, 40))
    for ids in (xs, ts) if padded else ():
        ids[np.arange(ids.shape[1]) >= np.random.randint(2, ids.shape[1], (6, 1))] = -1
    wanted = other(torch.tensor(xs), torch.tensor(ts))
    wanted.backward()
    loss, *grads = both_passes(model, xs, ts)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    for grad, expected in zip(grads, other.gradients(), strict=True):
        assert np.abs(grad - expected).max() <= 1e-4 * np.abs(expected).max()
    scores = other.scores(torch.tensor(xs), torch.tensor(ts)).detach().numpy()
    assert_close(model.predict(xs, ts)[ts >= 0], scores[ts >= 0], 1e-4)


@pytest.mark.parametrize("options", VARIANTS[:2])
def test_cached_decoding_equals_uncached(options, either_backend):
    model, ts = lively(**options), np.random.randint(0, 11, (3, 30))  # long enough for the cache to grow
    decoding, rows = model.start_decoding(XS), np.arange(3)
    expected = model.predict(XS, ts)
    for t in range(30):
        assert_close(decoding.step(ts[rows, t]), expected[rows, t])
        if choice := {4: [0, 0, 1, 2, 2], 15: [4, 1, 3], 22: [2, 2, 0, 2]}.get(t):
            decoding.select(choice)
            rows = rows[choice]


def test_generate_is_greedy_and_the_same_alone_or_in_a_batch(compiled):
    model = lively()
    ids = model.generate_batch(XS, 6, 7)
    assert (model.predict(XS, np.c_[[6] * 3, ids[:, :-1]]).argmax(axis=2) == ids).all()
    assert model.generate(XS, 6, 7) == [model.generate(XS[[n]], 6, 7) for n in range(3)] == ids.tolist()


def test_padding_has_no_effect_wherever_it_stands(compiled):
    model = lively()
    spread = [np.insert(ids, [1, 1, 3], -1, axis=1) for ids in (XS, TS)]
    assert_same_bits(both_passes(model, *spread), both_passes(model, XS, TS))


def test_pad_id_may_be_a_word(compiled):
    model = lively()
    expected = both_passes(model, XS, TS)
    model.pad_id = 7
    assert_same_bits(both_passes(model, np.where(XS < 0, 7, XS), np.where(TS < 0, 7, TS)), expected)


def test_an_empty_source_and_a_batch_with_nothing_to_score(either_backend):
    model = lively()
    assert all(np.isfinite(x).all() for x in both_passes(model, [[-1, -1], [1, 2]], [[6, 1], [6, 2]]))
    assert not any(np.any(x) for x in both_passes(model, [[1, 2]], [[6, -1]]))


def test_dropout_follows_the_seed_at_any_thread_count(compiled):
    model, runs = lively(d_model=96, dropout=0.3, attention_dropout=0.2), []
    xs, ts = np.random.randint(0, 11, (2, 40, 20))
    for seed, threads in (1, 1), (1, 3), (2, 1):
        np.random.seed(seed)
        fastseq.set_num_threads(threads)
        runs.append(both_passes(model, xs, ts))
    assert_same_bits(runs[0], runs[1])
    assert runs[0][0] != runs[2][0]
    assert model.forward(xs, ts, train_flg=False) == model.forward(xs, ts, train_flg=False) != runs[0][0]


def test_it_learns_under_the_books_trainer(compiled, capsys):
    xs = np.random.randint(1, 8, (1500, 4))
    ts, model = np.c_[np.zeros(len(xs), int), xs[:, ::-1]], Transformer(8, **SIZES | {"d_model": 48, "n_layers": 1})
    fastseq.Trainer(model, fastseq.Adam(0.005)).fit(xs[50:], ts[50:], max_epoch=12, batch_size=50, max_grad=1.0)
    assert sum(fastseq.eval_seq2seq(model, xs[[n]], ts[[n]], dict(enumerate("_abcdefg"))) for n in range(50)) >= 48


def test_the_defaults_are_the_papers_base_model_which_trains_and_decodes(compiled):
    model, optimizer = Transformer(11), fastseq.Adam(1e-5)
    assert sum(param.size for param in model.params) == 11 * 512 + 44_138_496  # as nn.Transformer, less its final norms
    before = model.forward(XS, TS, train_flg=False)
    for _ in range(3):
        model.forward(XS, TS)
        model.backward()
        optimizer.update(model.params, model.grads)
    assert model.forward(XS, TS, train_flg=False) < before
    assert model.generate_batch(XS, 6, 3).shape == (3, 3)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_alike(clone, compiled):
    model = lively()
    both_passes(model, XS, TS)
    pair = model, clone(model)
    for each in pair:
        fastseq.SGD(0.1).update(each.params, both_passes(each, XS, TS)[1:])
    assert_same_bits(*(both_passes(each, XS, TS) for each in pair))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.forward([[11]], [[0, 1]]), IndexError, "xs holds id 11"),
        (lambda m: m.forward([[1]], [[0, -2]]), IndexError, "ts holds id -2"),
        (lambda m: m.forward([[1.0]], [[0, 1]]), TypeError, "xs must hold integers"),
        (lambda m: m.forward(XS, TS[:2]), ValueError, "ts has shape"),
        (lambda m: m.forward(XS, TS[:, :1]), ValueError, "start id and at least one more"),
        (lambda m: (m.forward(XS, TS), m.generate(XS, 6, 2), m.backward()), RuntimeError, "needs forward"),
        (lambda m: Transformer(11, d_model=10, n_heads=4), ValueError, "cannot be divided"),
        (lambda m: Transformer(11, d_model=8, activation="tanh"), ValueError, "activation must be one of"),
        (lambda m: Transformer(0), ValueError, "vocab_size"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(lively())
