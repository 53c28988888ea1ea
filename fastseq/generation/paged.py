"""Runs a Transformer language model for the engine, on one KV cache that all the requests share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.decoding import hidden_states, is_unchanged, window_start
from fastseq.generation.images import numbered_images
from fastseq.generation.prefixes import CachedText, PrefixCache
from fastseq.generation.replay import MOST_SEQUENCES, Replay
from fastseq.generation.request import Request
from fastseq.layers.modes import no_backward, no_dropout

KEYS_PER_TOKEN = 32  # gathering this many cached keys for a prefill counts against the budget as one new token does


def paged_runner(model: Any, max_bytes: float) -> "PagedRunner | None":
    """Returns None unless it is a language model whose layers allow each sequence its own number of new tokens."""
    if not hasattr(model, "reset_state"):
        return None
    decoding = model.start_decoding(np.empty((1, 0), np.int64))
    if is_unchanged(decoding) and decoding._memory is None and decoding._can_use_cache(ragged=True):
        return PagedRunner(decoding._model, decoding._without_dropout, max_bytes)
    return None


class PagedRunner:
    """A step has up to two passes. One reads parts of prompts, and the other the newest tokens of the rest."""

    def __init__(self, model: Any, without_dropout: no_dropout, max_bytes: float) -> None:
        self._model = model
        self.max_len: int | None = getattr(model, "max_len", None)
        self._replay = Replay(model)
        self._without_dropout = without_dropout
        self._prefixes = PrefixCache(max_bytes)
        self._texts: dict[Request, CachedText] = {}
        self._starts: dict[Request, int] = {}  # where each text begins in its request's tokens

    @no_backward()
    def run(self, drafts: Mapping[Request, list[int]], budget: int) -> dict[Request, Array]:
        """Reads each request's new tokens and then its draft, with about `budget` tokens in all for the prompts.

        Returns the logits (K, V) of each request that has been read to its end. They are for the positions from its
        last token to the end of its draft, apart from those that an earlier call has read.
        """
        prompts: list[Request] = []
        unread: dict[Request, list[int]] = {}
        for request, draft in drafts.items():
            start = window_start(len(request.tokens), self.max_len)
            if self._starts.get(request, start) != start:
                self.release(request)
            self._starts[request] = start
            read = start + len(self._texts[request].ids) if request in self._texts else None
            if read is None or len(request.tokens) - read > MOST_SEQUENCES:
                prompts.append(request)
            else:
                unread[request] = request._keys_from(read) + draft[max(read - len(request.tokens), 0) :]
        with self._without_dropout:
            found = self._prefill(prompts, budget) if prompts else {}
            return found | (self._decode(unread, drafts) if unread else {})

    def _prefill(self, requests: list[Request], budget: int) -> dict[Request, Array]:
        texts: list[CachedText] = []
        read: dict[Request, list[int]] = {}
        complete: dict[Request, int] = {}  # the row of each prompt that this pass reads to its end
        for request in requests:
            if budget <= 0:
                break
            tokens = request._keys_from(self._starts[request])
            if request not in self._texts:  # the last token is always run, for its logits
                self._texts[request] = self._prefixes.open(np.array(tokens[:-1], np.int64))
            text = self._texts[request]
            unread = tokens[len(text.ids) :]
            count = min(len(unread), budget)
            if count == len(unread):
                complete[request] = len(texts)
            self._prefixes.reserve(len(unread))
            self._prefixes.extend([(text, unread[:count])])  # now the next prompt can share these tokens too
            texts.append(text)
            read[request] = unread[:count]
            budget -= count + (len(text.ids) - count) // KEYS_PER_TOKEN
        counts = [len(keys) for keys in read.values()]
        hs = self._hidden_states(read, [text.slots for text in texts], counts)
        if not complete:
            return {}
        last_tokens = np.cumsum(counts)[list(complete.values())] - 1
        return dict(zip(complete, self._logits(hs[last_tokens])[:, None], strict=True))

    def _decode(self, unread: dict[Request, list[int]], drafts: Mapping[Request, list[int]]) -> dict[Request, Array]:
        """Runs each token as a sequence of its own, which attends to the slots up to itself. That can be replayed."""
        self._prefixes.extend([(self._texts[request], ids) for request, ids in unread.items()])
        slots: list[Array] = []
        wanted: list[int] = []  # the tokens that need logits
        spans: dict[Request, slice] = {}
        for request, new in unread.items():
            own = self._texts[request].slots
            slots += [own[: len(own) - later] for later in reversed(range(len(new)))]
            count = min(len(new), 1 + len(drafts[request]))
            spans[request] = slice(len(wanted), len(wanted) + count)
            wanted += range(len(slots) - count, len(slots))
        hs = self._hidden_states(unread, slots, [1] * len(slots))
        logits = self._logits(hs if len(wanted) == len(slots) else hs[np.array(wanted)])
        return {request: logits[span] for request, span in spans.items()}

    def _hidden_states(self, read: Mapping[Request, list[int]], slots: list[Array], counts: list[int]) -> Array:
        """`read` has the keys of each request's new tokens, which are their ids unless they belong to an image."""
        rows = [
            row for request, keys in read.items() if request.images for row in request.images.rows(self._model, keys)
        ]
        ids, images = numbered_images(self._model, np.array([key for keys in read.values() for key in keys]), rows)
        cache = self._prefixes.cache
        hs = hidden_states(self._model, self._replay, ids, self._prefixes.step_over(slots, counts), images)
        if cache.states:
            name = type(next(iter(cache.states))).__name__
            raise RuntimeError(f"{name} keeps a state in seq.cache.states, so it must not set replayable")
        return hs

    def _logits(self, hs: Array) -> Array:
        return to_cpu(self._model._output_loss().scores(hs))

    def reject_draft(self, request: Request) -> None:
        """Forgets the part of the draft that the request did not go on to choose."""
        if request in self._texts:
            self._prefixes.truncate(self._texts[request], len(request.tokens) - 1 - self._starts[request])

    def release(self, request: Request) -> None:
        self._starts.pop(request, None)
        if request in self._texts:
            self._prefixes.close(self._texts.pop(request))
