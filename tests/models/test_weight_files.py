import os
import pickle

import numpy as np
import pytest
import safetensors.numpy

from fastseq import BaseModel, BetterRnnlm, Rnnlm
from tests.helpers import FIXTURES, assert_same_bits, f32, normal


class Bare(BaseModel):
    def __init__(self, *params):
        self.params = list(params)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["w.pkl", "w.safetensors"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_the_default_file_is_the_books_format(tmp_path):
    model, other = BetterRnnlm(5, 3, 3), BetterRnnlm(5, 3, 3)
    model.save_params()
    saved = pickle.loads((tmp_path / "BetterRnnlm.pkl").read_bytes())
    assert type(saved) is list and len(saved) == 9
    assert_same_bits(saved, [param.astype(np.float16) for param in model.params])
    other.load_params()
    assert_same_bits(other.params, [x.astype(np.float32) for x in saved])


def test_safetensors_is_lossless_and_holds_a_tie_once():
    model, other = BetterRnnlm(5, 3, 3), BetterRnnlm(5, 3, 3)
    model.params[0][0, 0] = 70000.123
    model.save_params("w.safetensors")
    other.load_params("w.safetensors")
    assert_same_bits(other.params, model.params)
    assert len(safetensors.numpy.load_file("w.safetensors")) == 8


def test_any_layout_is_saved_by_value(path):
    x = np.arange(12, dtype="f").reshape(3, 4)
    params = [x.T, x[::-1, ::2], x.astype(">f4"), f32(3), np.zeros((0, 2))]
    Bare(*params).save_params(path)
    other = Bare(*(np.ones(param.shape) for param in params))
    other.load_params(path)
    assert [x.tolist() for x in other.params] == [x.tolist() for x in params]


def test_format_version_1_opens():
    np.random.seed(7)
    expected, model = BetterRnnlm(3, 2, 2), BetterRnnlm(3, 2, 2)
    model.load_params(FIXTURES / "params_v1.safetensors")
    assert_same_bits(model.params, expected.params)


def test_a_pickle_that_the_book_wrote_opens():
    model = Rnnlm(23, 6, 9)
    model.load_params(FIXTURES / "book_rnnlm.pkl")
    assert_same_bits(model.params, [x.astype("f") for x in pickle.loads((FIXTURES / "book_rnnlm.pkl").read_bytes())])


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol_opens(protocol, tmp_path):
    saved = [normal(2, 3), normal(2, 3).T.astype(">f8", order="K"), np.zeros(0, "f")]
    (tmp_path / "Bare.pkl").write_bytes(pickle.dumps(saved, protocol))
    model = Bare(*(np.zeros(x.shape) for x in saved))
    model.load_params()
    assert [x.tolist() for x in model.params] == [x.tolist() for x in saved]


@pytest.mark.parametrize(
    ("metadata", "message"), [(None, "not written by"), ({"format": "fastseq-params", "version": "4"}, "newer fastseq")]
)
def test_another_safetensors_file_is_refused(metadata, message):
    safetensors.numpy.save_file({"0": f32([1])}, "w.safetensors", metadata)
    with pytest.raises(ValueError, match=message):
        Bare(f32([0])).load_params("w.safetensors")


def test_float16_overflow_points_to_safetensors(tmp_path):
    with pytest.raises(OverflowError, match=r"params\[1\] holds 70000.*\.safetensors"):
        Bare(f32([1]), f32([70000])).save_params()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([(2,), (1, 3)], r"params.1 has shape \(1, 3\) in .*, but \(2, 3\)"), ([(2,)], "holds 1 arrays|lacks 1 of")],
)
def test_a_file_that_does_not_fit_leaves_the_model_alone(path, shapes, message):
    Bare(*map(np.ones, shapes)).save_params(path)
    model = Bare(np.zeros(2), np.zeros((2, 3)))
    with pytest.raises(ValueError, match=message):
        model.load_params(path)
    assert not any(param.any() for param in model.params)


def test_untied_weights_do_not_load_into_a_tie(path):
    W = np.zeros((2, 3))
    Bare(normal(2, 3), normal(3, 2)).save_params(path)
    with pytest.raises(ValueError, match=r"ties params.0 and params.1"):
        Bare(W, W.T).load_params(path)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("content", [[MakesFolder()], [np.array([None])], [np.array([1])], {"W": f32([1])}, [[1.0]]])
def test_a_pickle_of_anything_else_is_refused(content, tmp_path):
    (tmp_path / "Bare.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(ValueError, match=r"Bare\.pkl cannot be loaded as weights"):
        Bare(f32([0])).load_params()
    assert not (tmp_path / "ran").exists()


def test_an_absurd_memo_index_is_refused(tmp_path):
    (tmp_path / "Bare.pkl").write_bytes(b"\x80\x04]r" + (1 << 25).to_bytes(4, "little") + b".")
    with pytest.raises(ValueError, match="it is damaged"):
        Bare(f32([0])).load_params()


def test_every_truncation_is_refused(path):
    model = Bare(normal(2, 2))
    model.save_params(path)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="cannot be loaded as weights"):
            model.load_params(path)


def test_an_oversized_file_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(ValueError, match="cannot take more than"):
        Bare(f32([0])).load_params(path)


def test_missing_files_and_folders_are_named(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        Bare().load_params(path)
    with pytest.raises(FileNotFoundError, match=path.name):
        Bare(f32([0])).save_params(path.parent / "missing" / path.name)


def test_a_folder_in_place_of_the_file_is_named(path):
    os.mkdir(path)
    with pytest.raises(OSError, match=str(path)):
        Bare(normal(2)).load_params(path)


def test_a_model_without_params_overwrites_nothing(path):
    with pytest.raises(ValueError, match="params is empty"):
        BaseModel().save_params(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    Bare(f32([1])).save_params(path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space left"):
        Bare(f32([2])).save_params(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["wide.safetensors", "wide.pkl"])
def test_a_weight_beyond_the_models_float_type_is_refused(name):
    wide = [np.ones(2), np.array([1.0, 1e300])]
    if name.endswith("pkl"):
        with open(name, "wb") as file:
            pickle.dump(wide, file)
    else:
        Bare(*wide).save_params(name)
    model = Bare(*np.zeros((2, 2), np.float32))
    with pytest.raises(ValueError, match="float32"):
        model.load_params(name)
    assert not np.any(model.params)
