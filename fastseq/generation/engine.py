"""`Engine`, the one loop that generates tokens for sampling, chat, transcription and the server."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.decoding import LONGEST, check_prompt_length
from fastseq.generation.images import PromptImages
from fastseq.generation.lockstep import LockstepRunner
from fastseq.generation.paged import PagedRunner, paged_runner
from fastseq.generation.request import Request
from fastseq.generation.sampler import Sampler
from fastseq.generation.speculation import Speculator

MAX_BATCH = 64
CACHE_MB = 512
PROMPT_CHUNK = 1024  # the prompt tokens that a step reads
SHARED_PROMPT_CHUNK = 128  # and that it reads while other requests wait for their next token


def vocab_size_of(model: Any) -> int:
    """A custom model may lack `vocab_size`. Its embedding matrix is then its first parameter, as in the book."""
    return model.vocab_size if hasattr(model, "vocab_size") else len(model.params[0])


class Engine:
    """Generate tokens for many requests at once, each with its own options.

    Requests may join and leave between any two steps (continuous batching). `sample`, `TextGenerator`, `Chat`,
    `Transcriber` and ``fastseq serve`` all run on this class. See :doc:`/docs/generation`.

    Parameters
    ----------
    model : object
        A language model or an encoder-decoder. If you write its `start_decoding` yourself, that object's ``step`` must
        also take several ids for each sequence, as an array (N, T).
    max_batch : int, default 64
        The most requests that run at once. Later ones wait for their turn.
    cache_mb : float, default 512
        The megabytes of KV cache that finished requests may keep, for later prompts that begin with the same tokens.
        The last request to finish is always kept. A draft model may keep as much again.
    speculate : bool, default False
        Guess the next tokens from the n-grams of each request's text, and check them in one pass. This is faster when
        the output repeats parts of the prompt, and does not change the output.
    draft : LanguageModel, optional
        A smaller model with the same vocabulary, which guesses when the n-grams do not. It turns `speculate` on.

    Notes
    -----
    Sharing prefixes and speculating need a language model whose layers are `replayable`, as those of `GPT` and `Llama`
    are. For other models, `cache_mb` and `speculate` have no effect.

    The cache is valid only for the current weights, so make a new engine if you change them. Use an engine from one
    thread at a time.

    Examples
    --------
    >>> engine = fastseq.Engine(fastseq.GPT(9, d_model=16, n_heads=2, n_layers=1, d_ff=32))
    >>> first = engine.add([1, 2, 3], max_tokens=5, temperature=0)
    >>> _ = engine.step()
    >>> second = engine.add([1, 2, 4], max_tokens=2, top_k=3)
    >>> while engine.is_busy:
    ...     _ = engine.step()
    >>> len(first.ids), len(second.ids), second.finish_reason
    (5, 2, 'length')
    """

    def __init__(
        self,
        model: Any,
        *,
        max_batch: int = MAX_BATCH,
        cache_mb: float = CACHE_MB,
        speculate: bool = False,
        draft: Any = None,
    ) -> None:
        if not hasattr(model, "start_decoding"):
            raise TypeError(f"model must be a language model with start_decoding, not {type(model).__name__}")
        self.model = model
        self._vocab_size = vocab_size_of(model)
        self._max_batch = checks.whole_number("max_batch", max_batch, 1)
        self._cache_bytes = checks.number("cache_mb", cache_mb, 0) * 1e6
        self._speculates = checks.flag("speculate", speculate) or draft is not None
        self._draft = draft
        self._waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that one can also leave from the middle
        self._running: list[Request] = []
        self._start_runners()

    def _start_runners(self) -> None:
        paged = paged_runner(self.model, self._cache_bytes)
        drafter = None if self._draft is None else paged_runner(self._draft, self._cache_bytes)
        if self._draft is not None and (paged is None or drafter is None):
            raise ValueError("with a draft model, both models must be language models whose layers are replayable")
        if self._draft is not None and (size := vocab_size_of(self._draft)) != self._vocab_size:
            raise ValueError(f"the draft model has {size:,} tokens, but the model has {self._vocab_size:,}")
        self._runner = paged or LockstepRunner(self.model)
        self._speculator = Speculator(paged.max_len, drafter) if paged and self._speculates else None

    @property
    def is_busy(self) -> bool:
        """Whether any request is still unfinished."""
        return bool(self._running or self._waiting)

    def add(
        self,
        prompt: ArrayLike,
        max_tokens: int,
        *,
        source: ArrayLike | None = None,
        images: Sequence[ArrayLike] | None = None,
        truncate: bool = False,
        **options: Any,
    ) -> Request:
        """Add a request, which starts at the next `step` if the batch has room.

        Parameters
        ----------
        prompt : list of int
            The token ids to continue. For an encoder-decoder, they begin the output, as BOS does.
        max_tokens : int
            The most tokens to generate, up to a million.
        source : array, optional
            For an encoder-decoder, the input of the encoder, without padding or a batch axis.
        images : array of shape (M, C, height, width), optional
            For a model with an `image_encoder`, the images that fill the prompt's image tokens. They must not change
            while the request runs. An image in a prefix that the cache already has is not encoded again.
        truncate : bool, default False
            Read only the last `max_len` tokens of a longer prompt, which is otherwise an error.
        **options
            The sampling options of `sample_stream`. With ``logprobs=k``, the request also records each token's
            log-probability and the `k` most likely alternatives.

        Returns
        -------
        Request
        """
        sampler = Sampler(self._vocab_size, **options)
        return self._submit(self._request("prompt", prompt, max_tokens, sampler, 0, source, truncate, images))

    def _request(
        self,
        name: str,
        prompt: ArrayLike,
        max_tokens: int,
        sampler: Sampler,
        index: int = 0,
        source: ArrayLike | None = None,
        truncate: bool = False,
        images: Sequence[ArrayLike] | None = None,
    ) -> Request:
        """Checks the arguments, and returns a request that has not been submitted yet."""
        is_language_model = hasattr(self.model, "reset_state")
        if is_language_model and source is not None:
            raise ValueError("source is for an encoder-decoder; a language model takes only a prompt")
        if not is_language_model and source is None:
            raise TypeError(f"a {type(self.model).__name__} is not a language model, so it needs a source")
        tokens = checks.host_ids(name, prompt, self._vocab_size, ("T",)).tolist()
        if not tokens:
            raise ValueError(f"{name} is empty, but a model needs at least one id to continue")
        limit = getattr(self.model, "max_len", None) or len(tokens)
        if images is not None and not len(images):
            images = None
        if images is None and hasattr(self.model, "_refuse_image_tokens"):
            self.model._refuse_image_tokens(tokens)
        if images is not None and len(tokens) > limit:
            raise ValueError(f"a prompt with images has {len(tokens):,} tokens, but the model reads {limit:,}")
        if not checks.flag("truncate", truncate):
            check_prompt_length(len(tokens), limit)
        max_tokens = checks.whole_number("max_tokens", max_tokens, 0, LONGEST)
        encoder_input = None if source is None else to_cpu(checks.array("source", source))
        prompt_images = None if images is None else self._prompt_images(images, tokens)
        return Request(tokens[-limit:], max_tokens, sampler, index, encoder_input, prompt_images)

    def _prompt_images(self, images: Sequence[ArrayLike], tokens: list[int]) -> PromptImages:
        if getattr(self.model, "image_encoder", None) is None:
            raise ValueError(f"this {type(self.model).__name__} reads only text, so it cannot be given images")
        if not isinstance(self._runner, PagedRunner):
            raise ValueError("generating from images needs a language model whose decoder's layers are replayable")
        return PromptImages(images, tokens, self.model.image_token_id)

    def _submit(self, request: Request) -> Request:
        if request.finish_reason is None:
            self._waiting[request] = None
        return request

    def cancel(self, request: Request) -> None:
        """Stop a request, and free its place in the batch. A request that has finished is left as it is."""
        if request in self._waiting:
            del self._waiting[request]
            request.finish_reason = "cancelled"
        elif request in self._running:
            self._release(request)
            request.finish_reason = "cancelled"

    def _release(self, request: Request) -> None:
        self._running.remove(request)
        self._runner.release(request)
        request.images = None  # whose memory a finished request must not hold on to
        if self._speculator is not None:
            self._speculator.release(request)

    def step(self) -> list[Request]:
        """Generate the next token of every running request, and read part of any new prompts.

        Returns
        -------
        list of Request
            The requests that got a token, or several with speculation. It also has those that failed by themselves, as
            when a logits processor raises. They end with the reason "error", and the others go on.

        Raises
        ------
        Exception
            An error of the model itself, which ends all the running requests.
        """
        while self._waiting and len(self._running) < self._max_batch:
            self._running.append(self._waiting.popitem(last=False)[0])
        try:
            return self._advance() if self._running else []
        except BaseException as error:  # even Ctrl-C, since the cache may be half written
            for request in self._running:
                request._fail(error)
            self._running = []
            self._start_runners()
            raise

    def _advance(self) -> list[Request]:
        running = self._running
        budget = SHARED_PROMPT_CHUNK if any(request.generated for request in running) else PROMPT_CHUNK
        speculator = self._speculator
        drafts = speculator.drafts(running, budget) if speculator else {request: [] for request in running}
        found = self._runner.run(drafts, budget)
        for request, logits in found.items():
            _choose_tokens(request, logits, drafts[request])
            if speculator is not None and isinstance(self._runner, PagedRunner):
                self._runner.reject_draft(request)
                speculator.after_step(request)
            if request.finish_reason is not None:
                self._release(request)
        return list(found)

    def run(self) -> Iterator[Request]:
        """Step until every request has finished, and yield each one whenever it gets new tokens.

        If a request fails, its error is raised. Call this again to go on with the others.
        """
        while self.is_busy:
            advanced = self.step()
            yield from (request for request in advanced if request.error is None)
            for request in advanced:
                if request.error is not None:
                    raise request.error


def _choose_tokens(request: Request, logits: Array, draft: list[int]) -> None:
    """Each row of the logits (1 + len(draft), V) assumes the guesses before it, and counts only if they hold."""
    try:
        for row, guess in zip(logits, [*draft, None], strict=True):
            if request._append(row) != guess or request.finish_reason is not None:
                break
    except Exception as error:  # which must not end the other requests
        request._fail(error)
