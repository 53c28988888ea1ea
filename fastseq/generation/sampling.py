"""Sampling from any language model."""

from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.generation.decoding import LONGEST
from fastseq.generation.engine import Engine, vocab_size_of
from fastseq.generation.sampler import Sampler


def sample_stream(
    model: Any,
    prompts: Iterable[ArrayLike],
    max_tokens: int,
    *,
    truncate: bool = False,
    speculate: bool = False,
    draft: Any = None,
    **options: Any,
) -> Iterator[tuple[int, int]]:
    """Sample a continuation of each prompt, and yield the tokens one at a time.

    The arguments are checked at the call, not at the first token. The model's own recurrent state is left as it was.

    Parameters
    ----------
    model : object
        A `LanguageModel`, or a recurrent language model such as `Rnnlm`.
    prompts : list of list of int
        The token ids of each prompt. Prompts may differ in length, but none may be empty.
    max_tokens : int
        The most tokens to add to each prompt, up to a million.
    truncate : bool, default False
        Read only the last `max_len` tokens of a prompt that is longer than the model's `max_len`. By default, such a
        prompt raises `ValueError`.
    speculate : bool, default False
        Use speculative decoding, as `Engine` describes.
    draft : LanguageModel, optional
        A draft model for speculative decoding.
    **options
        The sampling options. Those that change the logits apply in this order:

        skip_ids : list of int
            Tokens that are never sampled.
        logit_bias : dict of int to float
            A number to add to the logit of each of these tokens.
        repetition_penalty : float, default 1.0
            Applies to the tokens that are already in the text, including the prompt. It divides their positive logits
            and multiplies their negative ones.
        presence_penalty, frequency_penalty : float, default 0.0
            Subtracted from the logit of each token that has been generated: the first once, and the second for each
            time.
        no_repeat_ngram_size : int, default 0
            If it is n, no run of n tokens may occur twice in the text, including the prompt.
        logits_processors : list of callable
            Each is called as ``processor(ids, logits)`` before every token. It gets the list of the prompt's and the
            generated ids, and the logits (V,), which it may overwrite. It returns the new logits, where ``-np.inf``
            forbids a token.
        temperature : float, default 1.0
            Divides the logits. With 0, the most likely token is always chosen.
        top_k : int
            Keep only the `top_k` most likely tokens, and any that tie with the last of them.
        top_p : float, default 1.0
            Keep only the fewest most likely tokens whose probabilities sum to `top_p`, and any that tie with the last
            of them (nucleus sampling).
        min_p : float, default 0.0
            Keep only the tokens whose probability is at least `min_p` times the largest.
        seed : int
            Each prompt gets its own random generator, seeded by `seed` and the prompt's index. By default, the seed
            comes from NumPy's global generator, so it follows ``np.random.seed``.
        end_id : int or list of int
            Tokens that end an output (EOS). The token that ends it is included.

    Yields
    ------
    index : int
        The prompt's index in `prompts`.
    token : int
        The next token of its continuation.

    See Also
    --------
    sample : Returns the whole continuations.
    Engine : Takes requests at any time, and gives log-probabilities.

    Notes
    -----
    An output may run past the model's context. When the text outgrows `max_len`, the older half of the window is
    dropped and the rest is read again. In a `TransformerXL`, each token attends to the `mem_len` tokens before it, or
    to all of them if `mem_len` is 0.
    """
    engine = Engine(model, speculate=speculate, draft=draft)
    sampler = Sampler(vocab_size_of(model), **options)
    if sampler.logprobs is not None:
        raise TypeError("sample gives only ids; for logprobs, use an Engine or TextGenerator.complete")
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts must be a list of lists of ids, not {type(prompts).__name__}")
    checks.whole_number("max_tokens", max_tokens, 0, LONGEST)
    yielded = []  # for each prompt, how many of its request's tokens the caller has
    for i, prompt in enumerate(prompts):
        request = engine._submit(engine._request(f"prompts[{i}]", prompt, max_tokens, sampler, i, truncate=truncate))
        yielded.append(request.prompt_length)

    def sampled() -> Iterator[tuple[int, int]]:
        for request in engine.run():
            for token in request.tokens[yielded[request.index] :]:
                yield request.index, token
            yielded[request.index] = len(request.tokens)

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
        The options of `sample_stream`, such as `temperature`, `top_p`, `seed` and `end_id`. A checkpoint's defaults in
        ``model.generation`` apply only if you pass them.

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
