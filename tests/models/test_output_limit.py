import pytest

import fastseq


def test_no_model_begins_an_absurd_output():
    transformer = fastseq.Transformer(5, d_model=4, n_heads=1, n_layers=1, d_ff=4)
    for model, arguments in (
        (transformer, ([[1]], 0)),
        (fastseq.Seq2seq(5, 2, 2), ([[1]], 0)),
        (fastseq.RnnlmGen(5, 2, 2), (0, None)),
    ):
        with pytest.raises(ValueError, match="sample_size"):
            model.generate(*arguments, 10**12)
