"""Speculative decoding: guesses each request's next tokens, so that one pass of the model can check several.

The request still chooses every token from the model's own logits, and a guess counts only if it is that choice. So the
text is the same as without speculation, and a wrong guess costs only time.
"""

import sys
from dataclasses import dataclass

from fastseq.generation.paged import PagedRunner
from fastseq.generation.replay import MOST_SEQUENCES
from fastseq.generation.request import Request

# If the last n tokens occurred before, this many of those that followed them are guessed. Longer matches hold longer.
DRAFT_LENGTHS = {12: 11, 5: 5, 3: 2}
LONGEST_MODEL_DRAFT = 7


@dataclass
class Guesses:
    spelled: str = ""  # one character for each token of the request, so that `str.rfind` can search them
    model_draft_length: int = 3


class Speculator:
    """Guesses from the n-grams of a request's own text, or else with a smaller model."""

    def __init__(self, max_len: int | None, draft_model: PagedRunner | None) -> None:
        self._draft_model = draft_model
        self._max_len = min(max_len or sys.maxsize, (draft_model and draft_model.max_len) or sys.maxsize)
        self._guesses: dict[Request, Guesses] = {}
        self._from_model: dict[Request, int] = {}  # the length that each text has if its whole draft is accepted

    def drafts(self, requests: list[Request], budget: int) -> dict[Request, list[int]]:
        """Extra tokens in a pass are cheap only while it is small, so a full batch gets no drafts."""
        share = MOST_SEQUENCES // len(requests) - 1
        drafts: dict[Request, list[int]] = {request: [] for request in requests}
        wanted: dict[Request, int] = {}
        for request in requests if share > 0 else ():
            room = min(share, request.max_tokens - request.generated - 1, self._max_len - len(request.tokens))
            if request.generated and room > 0:
                guesses = self._guesses.setdefault(request, Guesses())
                drafts[request] = _from_ngrams(request.tokens, guesses)[:room]
                if not drafts[request] and request.images is None:  # the draft model would not see the images
                    wanted[request] = min(room, guesses.model_draft_length)
        if self._draft_model is not None and wanted:
            self._add_model_drafts(self._draft_model, drafts, wanted, budget)
        return drafts

    def _add_model_drafts(
        self, model: PagedRunner, drafts: dict[Request, list[int]], wanted: dict[Request, int], budget: int
    ) -> None:
        growing = list(wanted)
        while growing:
            found = model.run({request: drafts[request] for request in growing}, budget)
            for request, logits in found.items():
                drafts[request].append(int(logits[-1].argmax()))
                self._from_model[request] = len(request.tokens) + len(drafts[request])
            growing = [request for request in found if len(drafts[request]) < wanted[request]]

    def after_step(self, request: Request) -> None:
        """A draft from the model grows when all of it is accepted, and otherwise shrinks."""
        if self._draft_model is not None and request in self._from_model:
            self._draft_model.reject_draft(request)
            change = 1 if len(request.tokens) > self._from_model.pop(request) else -1
            guesses = self._guesses[request]
            guesses.model_draft_length = min(max(guesses.model_draft_length + change, 1), LONGEST_MODEL_DRAFT)

    def release(self, request: Request) -> None:
        self._guesses.pop(request, None)
        if self._draft_model is not None:
            self._draft_model.release(request)


def _from_ngrams(tokens: list[int], guesses: Guesses) -> list[int]:
    guesses.spelled += "".join(chr(token % sys.maxunicode) for token in tokens[len(guesses.spelled) :])
    text = guesses.spelled
    for size, draft_length in DRAFT_LENGTHS.items():
        if (start := text.rfind(text[-size:], 0, len(text) - 1)) >= 0:
            return tokens[start + size : start + size + draft_length]
    return []
