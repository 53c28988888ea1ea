"""Sampling from any language model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.decoding import LONGEST, check_logits, check_prompt_length, is_unchanged


@dataclass(frozen=True, kw_only=True)
class SamplingRule:
    """How one id is chosen from its logits. The fields apply in this order."""

    repetition_penalty: float = 1.0  # divides the positive logits of ids in the text so far, and multiplies the others
    temperature: float = 1.0  # divides all logits; 0 takes the likeliest id
    top_k: int | None = None  # keeps this many of the likeliest ids, and any that tie with the last
    top_p: float = 1.0  # keeps the fewest of the likeliest whose probabilities reach this, likewise

    def __post_init__(self) -> None:
        checks.number("repetition_penalty", checks.positive("repetition_penalty", self.repetition_penalty), 1e-6, 1e6)
        checks.number("temperature", self.temperature, 0)
        checks.number("top_p", checks.positive("top_p", self.top_p), high=1)
        if self.top_k is not None:
            checks.whole_number("top_k", self.top_k, 1)

    def choose(self, logits: Array, text: Sequence[int], rng: np.random.Generator) -> int:
        """Overwrites the logits (V,)."""
        if self.repetition_penalty != 1:
            seen = logits[text]
            logits[text] = np.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)
        best = int(logits.argmax())  # a NaN, if there is one
        check_logits(logits[best])
        if self.temperature == 0:
            return best
        ids = None
        if self.top_k is not None and self.top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        with np.errstate(over="ignore"):
            gaps = (logits if ids is None else logits[ids]).astype(np.float64) - logits[best]
            weights = np.exp(gaps / self.temperature)
        if self.top_p < 1:
            falling = np.sort(weights)[::-1]
            sums = falling.cumsum()
            weights[weights < falling[sums.searchsorted(self.top_p * sums[-1])]] = 0
        sums = weights.cumsum()
        sampled = int(sums.searchsorted((1 - rng.random()) * sums[-1]))  # never at a weight of zero
        return sampled if ids is None else int(ids[sampled])


def vocab_size_of(model: Any) -> int:
    """A custom model may lack `vocab_size`. Its embedding matrix is then its first parameter, as in the book."""
    return model.vocab_size if hasattr(model, "vocab_size") else len(model.params[0])


def _checked_prompts(prompts: Iterable[ArrayLike], vocab_size: int) -> list[list[int]]:
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts must be a list of lists of ids, not {type(prompts).__name__}")
    texts = [checks.host_ids(f"prompts[{i}]", prompt, vocab_size, ("T",)) for i, prompt in enumerate(prompts)]
    for i, text in enumerate(texts):
        if len(text) == 0:
            raise ValueError(f"prompts[{i}] is empty, but a model needs at least one id to continue")
    return [text.tolist() for text in texts]


def sample_stream(
    model: Any,
    prompts: Iterable[ArrayLike],
    max_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    end_id: ArrayLike | None = None,
    skip_ids: ArrayLike | None = None,
    truncate: bool = False,
) -> Iterator[tuple[int, int]]:
    """Sample a continuation of each prompt, and yield the tokens one at a time.

    At each step the logits pass through `repetition_penalty`, `temperature`, `top_k` and `top_p`, in that order. The
    arguments are checked at the call, not at the first token. The model's own recurrent state is left as it was.

    Parameters
    ----------
    model : object
        A `LanguageModel`, or a recurrent language model such as `Rnnlm`.
    prompts : list of list of int
        The token ids of each prompt. Prompts may differ in length, but none may be empty.
    max_tokens : int
        The most tokens to add to each prompt, up to a million.
    temperature : float, default 1.0
        Divides the logits. With 0, the most likely token is always chosen.
    top_k : int, optional
        Keep only the `top_k` most likely tokens, and any that tie with the last of them.
    top_p : float, default 1.0
        Keep only the fewest most likely tokens whose probabilities sum to `top_p`, and any that tie with the last of
        them (nucleus sampling).
    repetition_penalty : float, default 1.0
        Applies to the tokens that are already in the text, including the prompt. It divides their positive logits and
        multiplies their negative ones.
    seed : int, optional
        Each prompt gets its own random generator, seeded by `seed` and the prompt's index. By default, the seed comes
        from NumPy's global generator, so it follows ``np.random.seed``.
    end_id : int or list of int, optional
        Tokens that end an output (EOS). The token that ends it is included.
    skip_ids : list of int, optional
        Tokens that are never sampled.
    truncate : bool, default False
        Read only the last `max_len` tokens of a prompt that is longer than the model's `max_len`. By default, such a
        prompt raises `ValueError`.

    Yields
    ------
    index : int
        The prompt's index in `prompts`.
    token : int
        The next token of its continuation.

    See Also
    --------
    sample : Returns the whole continuations.

    Notes
    -----
    An output may run past the model's context. When the text outgrows `max_len`, the older half of the window is
    dropped and the rest is read again. In a `TransformerXL`, each token attends to the `mem_len` tokens before it, or
    to all of them if `mem_len` is 0.

    Prompts of different lengths are prefilled in one packed pass, provided that the texts will fit in `max_len` and the
    blocks are made of built-in layers. Otherwise the prompts advance together one token at a time, so it is faster to
    batch prompts of similar length.
    """
    if not (hasattr(model, "start_decoding") and hasattr(model, "reset_state")):
        raise TypeError(f"model must be a language model with start_decoding, not {type(model).__name__}")
    rule = SamplingRule(repetition_penalty=repetition_penalty, temperature=temperature, top_k=top_k, top_p=top_p)
    vocab_size = vocab_size_of(model)
    max_tokens = checks.whole_number("max_tokens", max_tokens, 0, LONGEST)
    texts = _checked_prompts(prompts, vocab_size)
    if (limit := getattr(model, "max_len", None)) and not checks.flag("truncate", truncate):
        check_prompt_length(max(map(len, texts), default=0), limit)
    texts = [text[-(limit or 0) :] for text in texts]
    skipped = checks.host_ids("skip_ids", [] if skip_ids is None else skip_ids, vocab_size, low=-vocab_size)
    given_ends = checks.integers("end_id", [] if end_id is None else end_id).ravel().tolist()
    end_ids = {checks.whole_number("end_id", i, 0, vocab_size - 1) for i in given_ends}
    seed = checks.seed(seed)

    def sampled() -> Iterator[tuple[int, int]]:
        """The prefill is one pass if the model allows. If not, a longer one is fed in as the others are sampled."""
        rngs = [np.random.default_rng([seed, i]) for i in range(len(texts))]
        ends = [len(text) + max_tokens for text in texts]
        live = list(range(len(texts) if max_tokens else 0))
        read = [0] * len(texts)  # how many ids of each the model has had
        decoding = model.start_decoding(np.empty((len(live), 0), np.int64))
        is_ragged = len(set(ends)) > 1 and is_unchanged(decoding) and decoding._can_read_prompts(max(ends) - 1)
        while live:
            if is_ragged and not read[live[0]]:
                logits = to_cpu(decoding._read_prompts(texts))
                read = list(map(len, texts))
            else:
                count = min(len(texts[i]) - read[i] for i in live)
                logits = to_cpu(decoding.step([texts[i][read[i] : read[i] + count] for i in live]))
                read = [known + count for known in read]
            logits[:, skipped] = -np.inf
            for row, i in enumerate(live):
                if len(texts[i]) == read[i]:
                    texts[i].append(chosen := rule.choose(logits[row], texts[i], rngs[i]))
                    ends[i] = 0 if chosen in end_ids else ends[i]
                    yield i, chosen
            going_on = [row for row, i in enumerate(live) if len(texts[i]) < ends[i]]
            if 0 < len(going_on) < len(live):
                decoding.select(going_on)
            live = [live[row] for row in going_on]

    return sampled()  # the checks above are made at once, not at the first id


def sample(model: Any, prompts: Iterable[ArrayLike], max_tokens: int, **options: Any) -> list[list[int]]:
    """Sample a continuation of each prompt from a language model.

    Parameters
    ----------
    model : object
        A `LanguageModel`, or a recurrent language model such as `Rnnlm`.
    prompts : list of list of int
        The token ids of each prompt. Prompts may differ in length, but none may be empty.
    max_tokens : int
        The most tokens to add to each prompt.
    **options
        The options of `sample_stream`: `temperature`, `top_k`, `top_p`, `repetition_penalty`, `seed`, `end_id`,
        `skip_ids` and `truncate`. A checkpoint's defaults in ``model.generation`` apply only if you pass them.

    Returns
    -------
    list of list of int
        The new tokens for each prompt, without the prompt itself.

    See Also
    --------
    sample_stream : Yields each token as soon as it is sampled.
    TextGenerator : Takes and returns text.

    Examples
    --------
    >>> model = fastseq.GPT(9, d_model=16, n_heads=2, n_layers=1, d_ff=32, max_len=8)
    >>> outputs = fastseq.sample(model, [[1, 2, 3], [4]], 5, temperature=0.8, top_k=3)
    >>> [len(ids) for ids in outputs]
    [5, 5]
    """
    prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
    stream = sample_stream(model, prompts, max_tokens, **options)
    outputs: list[list[int]] = [[] for _ in prompts]
    for i, chosen in stream:
        outputs[i].append(chosen)
    return outputs
