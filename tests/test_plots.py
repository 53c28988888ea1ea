import numpy as np
import pytest

from fastseq import plot_attention, plot_learning_curves
from tests.helpers import FIXTURES


def test_learning_curves_come_from_a_runs_folder(tmp_path):
    (axes,) = plot_learning_curves(FIXTURES / "translator_v1", tmp_path / "curves.png").axes
    assert [line.get_label() for line in axes.lines] == ["training", "validation"]
    assert axes.lines[0].get_ydata()[-1] < axes.lines[0].get_ydata()[0]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_attention_has_a_panel_a_head_and_tokens_stay_text(tmp_path):
    weights, source = np.random.random((5, 2, 3)), ["$\\nonsense$", "b", "c"]
    figure = plot_attention(weights, source, ["x", "y"], tmp_path / "map.png")
    assert len(figure.axes) == 5 and (figure.axes[4].images[0].get_array() == weights[4]).all()
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == source


def test_bad_input_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"weights has shape \(2, 3\), but \(3, 2\)"):
        plot_attention(np.ones((2, 3)), "ab", "xyz", tmp_path / "map.png")
    with pytest.raises(ValueError, match="no losses yet"):
        plot_learning_curves([], tmp_path / "curves.png")


def test_each_metric_has_a_panel_and_its_name_stays_text(tmp_path):
    names = ["$\\nonsense$", "_hidden", "loss", "a", "b"]
    log = [{"step": step, "metrics": dict.fromkeys(names, score)} for step, score in ((2, 0.5), (4, None), (6, 1))]
    _, *panels = plot_learning_curves(log, tmp_path / "curves.png").axes
    assert [axes.get_ylabel() for axes in panels] == names
    np.testing.assert_array_equal(panels[0].lines[0].get_xydata(), [[2, 0.5], [4, np.nan], [6, 1]])
