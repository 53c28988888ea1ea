"""Finds the language of a recording whose transcript is known."""

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.layers.activation import softmax
from fastseq.models.whisper import Whisper
from fastseq.tasks.speech.special_tokens import SpecialTokens

SCORED_TOKENS = 8  # the first few tokens of a text are enough
LEAST_PROBABILITY = 1e-30


def language_scores(model: Whisper, special: SpecialTokens, features: Array, text: list[int]) -> Array:
    """Returns the log-probability of each language together with the text. A strong accent misleads the audio alone."""
    languages = np.array(list(special.languages.values()))
    decoding = model.start_decoding(features[None])
    probabilities = [softmax(to_cpu(decoding.step([special.start])))[0, languages]]
    decoding.select(np.zeros_like(languages))  # one copy for each language
    fed = np.column_stack([languages, np.tile([special.transcribe, special.no_timestamps], (len(languages), 1))])
    for token in text[:SCORED_TOKENS]:
        probabilities.append(softmax(to_cpu(decoding.step(fed)))[:, token])
        fed = np.full(len(languages), token)
    return np.log(np.maximum(probabilities, LEAST_PROBABILITY)).sum(axis=0)
