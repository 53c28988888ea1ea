"""`Request`: one prompt in an `Engine`, with its options and its output so far."""

from typing import Literal, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.generation.images import PromptImages
from fastseq.generation.sampler import Sampler
from fastseq.layers.output_loss import likeliest

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Logprob(NamedTuple):
    """The model's log-probability of one generated token, as a named tuple.

    It is taken before the temperature, the penalties and any other option change the logits.

    Parameters
    ----------
    id : int
        The token.
    logprob : float
        The natural logarithm of its probability.
    top : list of (int, float)
        The most likely tokens at that position, with their log-probabilities, in falling order.
    """

    id: int
    logprob: float
    top: list[tuple[int, float]]


class Request:
    """One prompt in an `Engine`, and the output that it has so far. `Engine.add` creates it.

    Parameters
    ----------
    prompt : list of int
    max_tokens : int
    sampler : object
        The checked sampling options.
    index : int, default 0
        The prompt's position in its batch. With the seed, it decides the random numbers.
    source : array, optional
        What an encoder-decoder's encoder reads.
    images : object, optional
        The images that fill the prompt's image tokens.

    Attributes
    ----------
    tokens : list of int
        The prompt, followed by the generated tokens.
    logprobs : list of Logprob
        One for each generated token, if the option `logprobs` was given.
    finish_reason : {"stop", "length", "cancelled", "error"} or None
        Why the output ended, or None while it goes on. "stop" means that the model generated an `end_id`, and "length"
        that it reached `max_tokens`.
    error : BaseException or None
        What went wrong, if the reason is "error".
    """

    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        sampler: Sampler,
        index: int = 0,
        source: Array | None = None,
        images: PromptImages | None = None,
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.max_tokens = max_tokens
        self.sampler = sampler
        self.index = index
        self.source = source
        self.images = images
        self.logprobs: list[Logprob] = []
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self.error: BaseException | None = None
        self._rng: np.random.Generator | None = None  # made at its first use, since greedy decoding needs none

    @property
    def ids(self) -> list[int]:
        """The generated tokens, without the prompt. They include an `end_id` that ended the output."""
        return self.tokens[self.prompt_length :]

    @property
    def generated(self) -> int:
        """The number of generated tokens."""
        return len(self.tokens) - self.prompt_length

    def _keys_from(self, start: int) -> list[int]:
        """Returns `tokens[start:]`, but with a key for the contents of each image token. See `PromptImages`."""
        if self.images is None or start >= self.prompt_length:
            return self.tokens[start:]
        return self.images.keys[start:] + self.ids

    def _random(self) -> float:
        self._rng = self._rng or np.random.default_rng([self.sampler.seed or 0, self.index])
        return self._rng.random()

    def _append(self, logits: Array) -> int:
        """Chooses the next token from the model's logits (V,), which it may overwrite."""
        sampler = self.sampler
        adjusted = logits if sampler.logprobs is None else logits.copy()
        token = sampler.choose(sampler.adjusted(adjusted, self.tokens, self.prompt_length), self._random)
        if sampler.logprobs is not None:
            self.logprobs.append(_logprob_of(token, logits, sampler.logprobs))
        self.tokens.append(token)
        if token in sampler.end_ids:
            self.finish_reason = "stop"
        elif self.generated == self.max_tokens:
            self.finish_reason = "length"
        return token

    def _fail(self, error: BaseException) -> None:
        self.finish_reason = "error"
        self.error = error


def _logprob_of(token: int, logits: Array, alternatives: int) -> Logprob:
    (log_probs,), (ids,) = likeliest(logits[None], max(alternatives, 1))
    top = list(zip(ids.tolist(), log_probs.tolist(), strict=True))
    return Logprob(token, float(logits[token] - logits[ids[0]] + log_probs[0]), top[:alternatives])
