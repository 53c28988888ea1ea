"""Layers, models, optimizers, trainers and decoders give on the device what they give on the host."""

import copy

import numpy as np
import pytest

import fastseq
from fastseq import to_cpu, to_gpu
from fastseq.book.trainer import train_step
from fastseq.optim.ties import find_ties
from tests.helpers import assert_close, assert_same_bits, normal
from tests.layers import catalog
from tests.models.catalog import FAMILIES, LENGTHS, TS, XS, V, forward, laid_out_as, padded, pairs, running_text, texts

PADDED = padded(XS, LENGTHS)
MODELS = [name for name, family in FAMILIES.items() if family.on_any_device]


def plain_inputs(name):
    """The arguments of forward that need no option beside them. Image tokens would need their images."""
    batch = FAMILIES[name].batch()
    return (XS, *batch.inputs[1:]) if batch.images() else batch.inputs


def pair(name):
    """A model on the host, and its copy on the device."""
    model = FAMILIES[name].model()
    return model, to_gpu(copy.deepcopy(model))


def assert_like_the_hosts(cupy, results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert isinstance(result, cupy.ndarray) or (np.ndim(wanted) == 0 and result.dtype == np.float64)
        assert_close(to_cpu(result), wanted, 1e-4)


def both_passes(layer, arguments, move):
    np.random.seed(5)
    outs = out if isinstance(out := layer.forward(*arguments), tuple) else (out,)
    grads = layer.backward(*(move(normal(*x.shape, seed=9)) if x.ndim else 1.7 for x in outs))
    return [*outs, *(grads if isinstance(grads, tuple) else [] if grads is None else [grads]), *layer.grads]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("host_ids", [False, True])
@pytest.mark.parametrize("name", catalog.EXAMPLES)
def test_a_layer(cupy, name, host_ids, dtype):
    example, host_ids = catalog.EXAMPLES[name], host_ids or name == "NegativeSamplingLoss"  # or it draws other words
    arguments = [x if host_ids and x.dtype.kind != "f" else to_gpu(x) for x in example.arguments(dtype)]
    results = both_passes(example.make(*map(to_gpu, example.weights(dtype))), arguments, to_gpu)
    assert_like_the_hosts(cupy, results, both_passes(example.layer(dtype), example.arguments(dtype), to_cpu))


@pytest.mark.parametrize("name", ["TimeGRU", "TimeBiLSTM", "TimeAttention", "EncoderStack"])
def test_lengths_on_the_device(cupy, launched, name):
    example, lengths = catalog.EXAMPLES[name], np.array([3, 1])
    results = both_passes(to_gpu(example.layer()), map(to_gpu, [*example.arguments(), lengths]), to_gpu)
    assert_like_the_hosts(cupy, results, both_passes(example.layer(), [*example.arguments(), lengths], to_cpu))


@pytest.mark.parametrize("name", [name for name in MODELS if FAMILIES[name].batch().options])
def test_a_model_takes_its_other_inputs(cupy, launched, name):
    def run(model):
        loss = forward(model, FAMILIES[name].batch())
        model.backward()
        return [loss, *model.grads]

    host, device = pair(name)
    assert_like_the_hosts(cupy, run(device), run(host))


def trained(model, batch, optimizer):
    plan = fastseq.TrainingPlan(max_steps=3, accumulate=2, max_grad=1.0, checkpoint_every=2, average=2)
    return fastseq.fit(model, optimizer, [batch] * 3, plan, valid=[batch], progress=False).valid_loss


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains(cupy, launched, name):
    host, device = pair(name)
    losses = [trained(model, plain_inputs(name), fastseq.Momentum(0.3)) for model in (device, host)]
    assert_close(*losses, 1e-4)
    assert_like_the_hosts(cupy, device.params, host.params)


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Nesterov", "AdaGrad", "RMSprop", "Adam", "AdamW"])
def test_an_optimizer_follows_its_model(cupy, launched, name):
    def run(*moves):
        layer, optimizer = fastseq.MatMul(normal(3, 4, seed=1)), getattr(fastseq, name)(0.1)
        for step, move in enumerate(moves):
            optimizer.update(move(layer).params, [move(normal(3, 4, seed=step))])
        return layer.params

    assert_like_the_hosts(cupy, run(to_cpu, to_gpu, to_cpu, to_gpu), run(*[to_cpu] * 4))


@pytest.mark.parametrize("name", MODELS)
def test_moving_keeps_ties_and_bits(cupy, name):
    model, batch = FAMILIES[name].make(), plain_inputs(name)
    model.forward(*batch)
    before, ties = copy.deepcopy(model.params), find_ties(model.params)
    assert to_gpu(model) is model and find_ties(model.params) == ties
    assert all(isinstance(x, cupy.ndarray) for x in model.params + model.grads)
    with pytest.raises(RuntimeError, match="forward"):
        model.backward()
    model.forward(*map(to_gpu, batch))
    model.backward()
    assert find_ties(to_cpu(model).params) == ties and all(grad.any() for grad in model.grads[:2])
    assert_same_bits(model.params, before)


@pytest.mark.parametrize("max_grad", [None, 0.25])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "detr"])  # which matches on the host
def test_a_training_step_waits_once(counts, launched, name, max_grad):
    (_, model), (xs, ts, *_), optimizer = pair(name), plain_inputs(name), fastseq.Adam()
    takes_device_ids = name.endswith(("rnnlm", "_gen", "cbow", "skip_gram"))  # the others lay a batch out on the host
    for batch in [(xs, ts), *[(to_gpu(xs), to_gpu(ts))] * takes_device_ids]:
        before = counts["waits"]
        train_step(model, optimizer, *batch, max_grad)
        assert counts["waits"] == before + 1


def test_so_does_a_step_of_fit(counts, launched):
    def waits(steps):
        before, plan = counts["waits"], fastseq.TrainingPlan(max_steps=steps, accumulate=2)
        fastseq.fit(pair("transformer")[1], fastseq.AdamW(), [(XS, TS)] * 2, plan, progress=False)
        return counts["waits"] - before

    assert waits(5) - waits(2) == 3


@pytest.mark.parametrize(("position", "message"), [(0, "xs holds id 7, but the"), (1, "ts holds label 7, which")])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_bad_id_on_the_device_stops_the_update(cupy, launched, position, message, by_hand):
    (host, model), batch = pair("rnnlm"), [to_gpu(XS), to_gpu(TS)]
    batch[position][1, 2] = V
    with pytest.raises(IndexError, match=message):
        if by_hand:
            model.forward(*batch)
            model.backward()
            fastseq.SGD().update(model.params, model.grads)
        else:
            train_step(model, fastseq.SGD(), *batch, 1.0)
    assert_same_bits(map(to_cpu, model.params), host.params)
    assert train_step(model, fastseq.SGD(), to_gpu(XS), to_gpu(TS), 1.0) > 0


def test_negatives_for_device_targets_follow_the_same_law(cupy):
    sampler, target = fastseq.UnigramSampler([0, 0, 0, 0, 1, 1, 2, 3, 3, 4], 1.0, 2), np.zeros(20000, int)
    drawn = [to_cpu(sampler.get_negative_sample(move(target))) for move in (to_gpu, to_cpu)]
    assert drawn[0].all() and (drawn[0][:, 0] != drawn[0][:, 1]).all()
    assert_close(*(np.bincount(5 * x[:, 0] + x[:, 1]) / len(x) for x in drawn), 0.015)


@pytest.mark.parametrize("name", laid_out_as(pairs))
def test_searching(cupy, launched, name):
    def outputs(model, xs):
        beams = [[x.ids for x in best] for best in fastseq.beam_search(model, xs, 0, 1, 5, n_best=2, skip_ids=[0])]
        return beams, fastseq.greedy_search(model, xs, 0, 1, 5), model.generate(xs, 0, 4)

    host, device = pair(name)
    assert outputs(device, to_gpu(PADDED)) == outputs(host, PADDED)


@pytest.mark.parametrize("name", [name for name in laid_out_as(running_text, texts) if name in MODELS])
def test_sampling(cupy, launched, name):
    host, device = (fastseq.sample(model, [[1], [2, 3, 4]], 9, top_k=5, seed=1) for model in pair(name))
    assert device == host


def test_the_books_trainers_and_utilities(cupy, launched, tmp_path):
    def run(move):
        np.random.seed(0)
        model, corpus = move(fastseq.BetterRnnlmGen(V, 7, 7)), move(np.arange(90) ** 2 % V)
        fastseq.RnnlmTrainer(model, fastseq.SGD()).fit(corpus[:-1], corpus[1:], 1, 4, 5, 0.25)
        model.reset_state()
        fastseq.Trainer(model, fastseq.Adam()).fit(move(XS), move(TS), 1, 3)
        model.save_params(tmp_path / "weights.pkl")
        model.load_params(tmp_path / "weights.pkl")
        model.reset_state()
        perplexity, vectors = fastseq.eval_perplexity(model, corpus, 1, 9), model.params[0]
        error = fastseq.cross_entropy_error(fastseq.softmax(vectors), move(np.zeros(V, int)))
        return [perplexity, float(error), float(fastseq.cos_similarity(*vectors[:2])), *model.generate(1, None, 5)]

    assert_close(run(to_gpu), run(to_cpu), 1e-3)


def test_berts_encoder_alone(cupy, launched):
    def run(model, move):
        hs = model.encode(move(XS), move(PADDED >= 0))
        model.encode_backward(hs)
        return hs, *model.grads, model.predict(XS, PADDED >= 0)

    host, device = pair("bert_masked")
    assert_like_the_hosts(cupy, run(device, to_gpu), run(host, to_cpu))


def test_an_array_on_another_gpu_is_refused(cupy, monkeypatch):
    x = to_gpu(normal(3))
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 7)
    with pytest.raises(ValueError, match="is on cuda:0, but cuda:7 is current"):
        fastseq.sigmoid(x)


@pytest.mark.parametrize(
    ("target", "fault", "error"),
    [
        ("fastseq.layers.embedding.on_device_of", lambda like, x: x, TypeError),
        ("fastseq.training.checkpoints.on_device_of", lambda like, x: x, ValueError),
        ("fastseq.training.loop.to_cpu", np.asarray, TypeError),
        ("fastseq.layers.base._new_gradient", lambda x: np.zeros_like(x, subok=False), TypeError),
    ],
    ids=["ids left on the host", "a host array assigned", "an implicit transfer", "a keyword that CuPy lacks"],
)
def test_a_planted_fault_is_caught_by_the_stand_in(counts, monkeypatch, target, fault, error):
    _, model = pair("rnnlm")
    monkeypatch.setattr(target, fault)
    with pytest.raises(error):
        fastseq.MatMul(model.params[0])
        trained(model, (XS, TS), fastseq.SGD())


def test_text_batches_take_ids_on_the_device(cupy):
    ids = np.arange(20)
    expected = fastseq.TextBatches(ids, 2, 3)()[0].inputs
    assert np.array_equal(fastseq.TextBatches(to_gpu(ids), 2, 3)()[0].inputs, expected)


def test_muon_trains_there_too(cupy, launched):
    host, device = pair("llama")
    losses = [trained(model, FAMILIES["llama"].batch().inputs, fastseq.Muon(model, 0.01)) for model in (device, host)]
    assert_close(*losses, 1e-3)


def test_clipping_and_an_update_are_three_launches_for_any_number_of_weights(launched):
    model = pair("transformer")[1]
    optimizer = fastseq.AdamW()
    model.forward(XS, TS)
    model.backward()
    launched.clear()
    fastseq.clip_grads(model.grads, 1e-3)
    optimizer.update(model.params, model.grads)
    assert len(model.params) > 50 and list(launched) == ["sum_squares", "update_all", "update_all"]


class OwnMomentum:
    lr = 0.1
    velocities = None

    def update(self, params, grads):
        self.velocities = self.velocities or [0 * param for param in params]
        for param, grad, velocity in zip(params, grads, self.velocities, strict=True):
            velocity += grad - 0.1 * velocity
            param -= self.lr * velocity


def test_an_optimizer_of_your_own_resumes_with_batches_on_the_device(cupy, launched, tmp_path):
    def run(move, out):
        for steps in 2, 4:
            model, batch = move(FAMILIES["better_rnnlm"].model()), (move(XS), move(TS))
            options = {"valid": iter([batch]), "out": out, "resume": True, "progress": False}
            fastseq.fit(model, OwnMomentum(), [batch] * 2, fastseq.TrainingPlan(max_steps=steps), **options)
        return model.params

    assert_like_the_hosts(cupy, run(to_gpu, tmp_path / "device"), run(to_cpu, tmp_path / "host"))


def test_looking_inside_a_model_and_checking_it(cupy, launched):
    def run(model):
        fastseq.check_decoding(model, XS)
        with fastseq.packed(model), fastseq.capture(model, "*attention") as captured:
            model.predict(XS)
        model.forward(XS, TS, False)
        return [*(x.output for x in captured.values()), model.stack.blocks[0].attention.weights()]

    host, device = pair("llama")
    assert_like_the_hosts(cupy, run(device), run(host))


def test_the_books_corpus_utilities(cupy):
    def run(corpus):
        return *fastseq.create_contexts_target(corpus), fastseq.convert_one_hot(corpus, V)

    assert_like_the_hosts(cupy, run(to_gpu(XS.ravel())), run(XS.ravel()))
