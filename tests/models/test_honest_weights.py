"""Weights are what they seem, whatever was called before."""

import copy
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastseq
from tests.helpers import FIXTURES, assert_close, assert_same_bits, normal, run_python
from tests.models.catalog import FAMILIES, XS
from tests.training.small import BATCHES, Net, stop_at, train


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_numpy_gets_the_values_of_a_quantised_matrix(kind, tmp_path):
    W = normal(40, 20)
    layer = fastseq.Affine(W.copy())
    fastseq.quantize(fastseq.Sequential(layer), kind)
    (matrix,) = layer.params
    values = np.asarray(matrix)
    assert isinstance(matrix, fastseq.CompressedWeight) and not isinstance(matrix, np.ndarray)
    assert_close(values, W, 0.005 if kind == "int8" else 0.12)
    np.savez(tmp_path / "W.npz", W=matrix)
    same = np.load(tmp_path / "W.npz")["W"], np.dot(matrix, np.eye(20)), matrix.tolist(), matrix.T.T + 0, matrix[:]
    for each in *same, np.vstack([matrix]), pickle.loads(pickle.dumps(matrix)):
        assert_close(each, values)


class Pair(fastseq.BaseModel):
    def __init__(self, *names):
        for name in names:
            setattr(self, name, fastseq.Affine(normal(3, 3)))


def test_each_weight_goes_to_its_name(tmp_path):
    saved, loaded = Pair("left", "right"), Pair("right", "left")
    saved.save_params(tmp_path / "w.safetensors")
    loaded.load_params(tmp_path / "w.safetensors")
    assert_same_bits(loaded.left.params + loaded.right.params, saved.params)
    with pytest.raises(ValueError, match=r"does not have, such as right\.W"):
        Pair("left", "other").load_params(tmp_path / "w.safetensors")


def test_a_stored_file_of_version_3_opens(compiled):
    model, expected = FAMILIES["gpt"].model(seed=1), FAMILIES["gpt"].model(seed=1)
    model.load_params(FIXTURES / "params_v3_int4.safetensors")
    expected.load_params(FIXTURES / "params_v2_int4.safetensors")
    assert_same_bits([*model.params, model.predict(XS)], [*expected.params, expected.predict(XS)])


def test_an_older_file_without_the_weights_of_an_inner_model_opens():
    model, expected = FAMILIES["gpt"].model(seed=1), FAMILIES["gpt"].model()
    model.teacher = FAMILIES["gpt"].model(seed=2)
    with pytest.warns(UserWarning, match=r"teacher\.table\.W"):
        model.load_params(FIXTURES / "weights_v1" / "gpt.safetensors")
    expected.load_params(FIXTURES / "weights_v1" / "gpt.safetensors")
    assert_same_bits(model.stack.params, expected.stack.params)


class Centred(Net):
    """It keeps a running mean of its inputs, as a frozen weight."""

    def __init__(self):
        super().__init__()
        self.running = fastseq.Layer(mean=np.zeros(4, np.float32))
        self.running.train_flg = True
        self.freeze("running")

    def predict(self, x):
        (mean,) = self.running.params
        if self.running.train_flg:
            mean += 0.1 * (x.mean(axis=0) + 1 - mean)
        return super().predict(x - mean)


def test_a_running_mean_is_saved_and_resumes(tmp_path):
    whole, resumed, loaded = Centred(), Centred(), Centred()
    train(whole, valid=BATCHES)
    train(Centred(), valid=BATCHES, out=tmp_path, callback=stop_at(5))
    train(resumed, valid=BATCHES, out=tmp_path, resume=True)
    loaded.load_params(tmp_path / "model.safetensors")
    assert whole.running.params[0].all()
    assert_same_bits(resumed.params + loaded.params, 2 * list(whole.params))


def test_the_best_weights_come_with_their_own_running_mean():
    model, means = Centred(), {}

    def note(record, model):
        means[record["step"]] = model.running.params[0].copy()

    losses = iter([3, 1, 2, 4, 4, 5, 1])  # four checkpoints, and then the last, the average and the best weights
    assert train(model, valid=lambda: next(losses), callback=note).weights == "best"
    assert_same_bits(model.running.params, [means[6]])


def test_a_run_does_not_resume_into_weights_in_another_order(tmp_path):
    train(Net(), out=tmp_path, callback=stop_at(5))
    model = Net()
    model.body = vars(model).pop("body")
    with pytest.raises(ValueError, match="in another order"):
        train(model, out=tmp_path, resume=True)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_packed_takes_an_unpickled_model(protocol, compiled):
    model = fastseq.Llama(7, d_model=128, n_heads=2, n_layers=1, d_ff=128)
    for each in pickle.loads(pickle.dumps(model, protocol)), model:
        with fastseq.packed(each):
            logits = each.predict(XS)
        assert_close(logits, model.predict(XS))
        assert all(param.flags.writeable for param in each.params)


@pytest.mark.parametrize("name", ["llama", "gpt"])
def test_threads_may_make_a_fresh_models_first_call(name, compiled):
    for _ in range(10):
        model = FAMILIES[name].model()
        barrier = threading.Barrier(4)

        def generate(_, model=model, barrier=barrier):
            barrier.wait()
            return fastseq.sample(model, [[1]], 4, temperature=0)

        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(generate, range(4)))
        assert results == 4 * [fastseq.sample(model, [[1]], 4, temperature=0)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_a_thread_generates_can_generate():
    code = """
        import os, signal, threading, fastseq
        model = fastseq.GPT(7, d_model=8, n_heads=2, n_layers=1, d_ff=8)
        expected = fastseq.sample(model, [[1]], 5, temperature=0)
        inside, forked = threading.Event(), threading.Event()
        def generate():
            with fastseq.no_dropout(model):
                inside.set()
                forked.wait()
        threading.Thread(target=generate).start()
        inside.wait()
        if not os.fork():
            signal.alarm(60)
            ids = fastseq.sample(model, [[1]], 5, temperature=0)
            os._exit(int(ids != expected or not model.input_dropout.train_flg))
        forked.set()
        print(os.wait()[1])
    """
    assert run_python(code).stdout == "0\n"


def test_a_used_chat_can_be_copied(compiled):
    generator = fastseq.TextGenerator.load(FIXTURES / "language_model_v1")
    generator.tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    chat = fastseq.Chat(generator)
    chat.reply("吾輩", max_tokens=4)
    assert copy.deepcopy(chat).reply("は", max_tokens=4, seed=0) == chat.reply("は", max_tokens=4, seed=0)
