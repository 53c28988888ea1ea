"""Runs any model that has `start_decoding` for the engine. Requests that join in the same step advance together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.generation.request import Request
from fastseq.generation.search import Decoding


class Decodable(Protocol):
    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Decoding: ...


@dataclass
class Group:
    decoding: Decoding
    requests: list[Request]
    read: int = 0  # how many tokens of each request the model has had


class LockstepRunner:
    """It serves recurrent models, encoder-decoders, and models with layers that keep a state of their own."""

    def __init__(self, model: Decodable) -> None:
        self._model = model
        self._groups: list[Group] = []
        self._running: set[Request] = set()

    def run(self, drafts: Mapping[Request, list[int]], budget: int) -> dict[Request, Array]:
        """Works as `PagedRunner.run` does, but takes only empty drafts."""
        if joining := [request for request in drafts if request not in self._running]:
            self._groups.append(Group(self._start(joining), joining))
            self._running.update(joining)
        self._groups = [group for group in self._groups if not self._running.isdisjoint(group.requests)]
        found: dict[Request, Array] = {}
        for group in self._groups:
            rows = [row for row, request in enumerate(group.requests) if request in self._running]
            if len(rows) < len(group.requests):
                group.decoding.select(np.array(rows))
                group.requests = [group.requests[row] for row in rows]
            # A longer prompt is fed in while the shorter ones are already being continued.
            end = min(group.read + budget, *(len(request.tokens) for request in group.requests))
            ids = np.array([request.tokens[group.read : end] for request in group.requests])
            logits = to_cpu(group.decoding.step(ids[:, 0] if ids.shape[1] == 1 else ids))
            group.read = end
            for row, request in enumerate(group.requests):
                if len(request.tokens) == end:
                    found[request] = logits[row : row + 1]
        return found

    def _start(self, requests: list[Request]) -> Decoding:
        sources = [request.source for request in requests if request.source is not None]
        if not sources:
            return self._model.start_decoding(np.empty((len(requests), 0), np.int64))
        lengths = [len(source) for source in sources]
        if len(set(lengths)) == 1:
            return self._model.start_decoding(np.stack(sources))
        padded = [np.pad(source, (0, max(lengths) - len(source))) for source in sources]
        return self._model.start_decoding(np.stack(padded), lengths)

    def release(self, request: Request) -> None:
        self._running.discard(request)
        if not self._running:
            self._groups = []
