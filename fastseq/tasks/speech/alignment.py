"""Finds when each word was spoken, from where the decoder's cross-attention looks as it predicts that word."""

import math
import unicodedata
from contextvars import Context
from itertools import product
from typing import NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.audio import SPEECH_RATE
from fastseq.io.source import source_of
from fastseq.models.whisper import Whisper
from fastseq.tasks.speech.decoding import Decoded, Phrase, TimedWord
from fastseq.tasks.speech.segments import is_unspaced
from fastseq.tasks.speech.special_tokens import STEP, SpecialTokens
from fastseq.tokenizer.text_stream import TextStream
from fastseq.tokenizer.tokenizer import Tokenizer

# A step of the audio is a pause if the words attend to it less than this fraction of a usual token's peak.
PAUSE_AT_PUNCTUATION = 0.2
PAUSE_ELSEWHERE = 0.06
SLACK = 2 * SPEECH_RATE  # how far outside its phrase's timestamps a word may be, in samples
SENTENCE_ENDS = tuple(".?!。？！।؟")  # noqa: RUF001
SENTENCE_PAUSE = SPEECH_RATE // 5  # a phrase is split at such a pause after a sentence, but not after "Dr."
LONG_PAUSE = 2 * SPEECH_RATE  # and at this one anywhere


class Spelling(NamedTuple):
    text: str
    tokens: slice  # of its phrase
    spoken: int  # how many of those come before any closing punctuation


def own_heads(model: Whisper) -> list[tuple[int, int]]:
    """Returns the block and the place of each head that follows the speech, if the checkpoint lists them.

    A distilled checkpoint may have kept its teacher's list, which says nothing about its own heads.
    """
    listed = source_of(model).generation.get("alignment_heads")
    pairs = checks.integers("the model's alignment_heads", listed, ("N", 2)).tolist() if listed else []
    fit = all(0 <= block < len(model.decoder.blocks) and 0 <= head < model.config.n_heads for block, head in pairs)
    return [(block, head) for block, head in pairs] if fit else []


def split_into_words(tokenizer: Tokenizer, ids: list[int], unspaced: bool) -> list[Spelling]:
    """Without spaces, each token that completes a character is a word. Punctuation joins the word before it."""
    words: list[Spelling] = []
    stream = TextStream(tokenizer, [])
    done = 0  # tokens
    for count, token in enumerate(ids, 1):
        if not (piece := stream.add(token)):
            continue
        is_punctuation = all(unicodedata.category(character)[0] == "P" for character in piece)
        begins_word = piece[0].isspace() or (unspaced and not is_punctuation)
        if not words or (begins_word and words[-1].text):
            words.append(Spelling("", slice(done, done), 1))
        text, tokens, spoken = words[-1]
        spoken = spoken if is_punctuation else count - tokens.start
        words[-1] = Spelling((text + piece).lstrip(), slice(tokens.start, count), spoken)
        done = count
    return [word._replace(text=" ".join(word.text.split())) for word in words if word.text]


def best_path(scores: Array) -> Array:
    """Dynamic time warping: gives each of T rows a run of the S steps, in order, for the highest sum of scores.

    Returns the T + 1 boundaries of the runs, from 0 to S. A run may be empty.
    """
    T, S = scores.shape
    sums = np.pad(scores.cumsum(axis=1, dtype=np.float64), [(0, 0), (1, 0)])  # a run from a to b has sums[b] - sums[a]
    best = np.where(np.arange(S + 1) == 0, 0.0, -np.inf)  # the score of the rows so far, by the step at which they end
    gains = np.empty((T, S + 1))  # for each row, by the step at which it starts
    for t in range(T):
        gains[t] = best - sums[t]
        best = np.maximum.accumulate(gains[t]) + sums[t]
    boundaries = np.full(T + 1, S)
    for t in reversed(range(T)):
        boundaries[t] = gains[t, : boundaries[t + 1] + 1].argmax()
    return boundaries


def word_spans(attention: Array, words: list[Spelling], first: int, last: int) -> Array:
    """Returns each word's start and end (words, 2), between the steps `first` and `last`.

    `attention` (T, S) has a row for each token. A row for a pause goes between the words, and takes what none attends.
    """
    attention = attention[:, first:last]
    pause = np.full(attention.shape[1], np.median(attention.max(axis=1, initial=0)))
    rows = [PAUSE_AT_PUNCTUATION * pause]
    spans = []
    for word in words:
        own = attention[word.tokens]
        spans.append((len(rows), len(rows) + word.spoken))
        may_pause = word.spoken < len(own) or word is words[-1]
        rows += [*own[: word.spoken], (PAUSE_AT_PUNCTUATION if may_pause else PAUSE_ELSEWHERE) * pause]
    return first + best_path(np.array(rows))[np.array(spans)]


def _attention(model: Whisper, special: SpecialTokens, decoded: Decoded, translate: bool) -> list[Array]:
    """Returns (T, S) for each phrase: where the model looks as it predicts each token, in a text without timestamps."""
    blocks = len(model.decoder.blocks)
    heads = own_heads(model) or list(product(range(blocks // 2, blocks), range(model.config.n_heads)))
    prompt = [special.start, *special.prompt(decoded.rules.language, translate)]
    ids = [*prompt, *(token for phrase in decoded.phrases for token in phrase.ids)]
    # A new context is outside any `no_backward` of the caller's, in which attention would keep no weights.
    weights = Context().run(model._cross_attention_weights, decoded.encoded, ids[:-1], heads)
    ends = np.cumsum([len(phrase.ids) for phrase in decoded.phrases])
    return np.split(weights.mean(axis=0)[len(prompt) - 1 :], ends[:-1])


def with_words(
    model: Whisper, tokenizer: Tokenizer, special: SpecialTokens, decoded: Decoded, translate: bool, slack: int
) -> list[Phrase]:
    """Returns the phrases with their words, which may lie up to `slack` samples outside their timestamps."""
    chunk = decoded.chunk
    unspaced = is_unspaced(decoded.rules.language, translate)
    phrases = []
    done = chunk.start
    for phrase, attention in zip(decoded.phrases, _attention(model, special, decoded, translate), strict=True):
        if not (spellings := split_into_words(tokenizer, phrase.ids, unspaced)):
            continue
        first = (max(phrase.start - slack, done) - chunk.start) // STEP
        last = math.ceil((min(phrase.end + slack, chunk.end) - chunk.start) / STEP)
        spans = np.minimum(chunk.start + STEP * word_spans(attention, spellings, first, last), chunk.end).tolist()
        words = [TimedWord(*chunk.tightened(*span), x.text, x.tokens) for span, x in zip(spans, spellings, strict=True)]
        phrases.append(phrase._replace(words=tuple(words)))
        done = words[-1].end
    return phrases


def split_at_pauses(phrase: Phrase) -> list[Phrase]:
    """Returns the sentences of a phrase, each with the times of its words."""
    groups = [[phrase.words[0]]]
    for word in phrase.words[1:]:
        previous = groups[-1][-1]
        if word.start - previous.end >= (SENTENCE_PAUSE if previous.text.endswith(SENTENCE_ENDS) else LONG_PAUSE):
            groups.append([])
        groups[-1].append(word)
    phrases = []
    for words in groups:
        tokens = slice(words[0].tokens.start, words[-1].tokens.stop)
        phrases.append(
            Phrase(words[0].start, words[-1].end, phrase.ids[tokens], phrase.log_probs[tokens], tuple(words))
        )
    return phrases
