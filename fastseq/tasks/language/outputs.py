"""Turns a request's tokens into text as they come, and applies its stop strings."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from fastseq.generation.engine import Engine
from fastseq.generation.request import FinishReason, Logprob, Request
from fastseq.notices import notify
from fastseq.tasks.language.tool_calls import ToolCall, ToolCallFormat
from fastseq.tokenizer.text_stream import TextStream
from fastseq.tokenizer.tokenizer import Tokenizer

Reason = FinishReason | Literal["tool_calls"]


class Completion(NamedTuple):
    """One output of `TextGenerator.complete`, as a named tuple.

    Parameters
    ----------
    text : str
        The new text, without the prompt, a stop string or the tool calls.
    finish_reason : {"stop", "length", "tool_calls"}
        It is "stop" after EOS or a stop string, and "length" if `max_tokens` cut the output short.
    ids : list of int
        The generated tokens, including EOS or those of a stop string.
    logprobs : list of Logprob
        One for each of `ids`, if the option `logprobs` was given.
    tool_calls : list of ToolCall
        The calls in the answer, if the option `tools` was given.
    prompt_tokens : int
        The number of tokens in the prompt.
    """

    text: str
    finish_reason: Reason | None
    ids: list[int]
    logprobs: list[Logprob]
    tool_calls: list[ToolCall]
    prompt_tokens: int


class Output:
    """The text of one request. It holds back what may still become a stop string or a tool call."""

    def __init__(
        self,
        engine: Engine,
        request: Request,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        tool_format: ToolCallFormat | None,
        shows_end: bool,
        first_word_has_space: bool = False,
    ) -> None:
        self._engine = engine
        self.request = request
        self.finish_reason: Reason | None = None
        self.tool_calls: list[ToolCall] = []
        self.generated = 0  # the tokens that have been decoded; a speculative step may go past a stop string
        self._stream = TextStream(tokenizer, request.tokens[-4:])
        self._stop = stop
        self._tool_format = tool_format
        self._shows_end = shows_end
        self._first_word_has_space = first_word_has_space  # which then is no part of the answer
        self._text = ""
        self._given = 0  # characters

    def start(self) -> None:
        self._engine._submit(self.request)

    def cancel(self) -> None:
        self._engine.cancel(self.request)

    def take(self) -> str:
        """Returns the text that is new since the last call."""
        request = self.request
        for token in request.tokens[request.prompt_length + self.generated :]:
            if self.finish_reason is None:
                self._add(token)
        self.finish_reason = self.finish_reason or request.finish_reason
        end = self._visible_length()
        piece = self._text[self._given : end]
        self._given += len(piece)
        return piece

    def _add(self, token: int) -> None:
        self.generated += 1
        known = len(self._text)
        if self._shows_end or token not in self.request.sampler.end_ids:
            self._text += self._stream.add(token)
        if self._first_word_has_space:
            self._text = self._text.lstrip(" ")
        starts = [self._text.find(stop, max(known - len(stop), 0)) for stop in self._stop]
        if max(starts, default=-1) >= 0:
            self._text = self._text[: min(start for start in starts if start >= 0)]
            self.finish_reason = "stop"
            self.cancel()

    def _visible_length(self) -> int:
        text = self._text
        tools = self._tool_format
        if tools is not None and (start := tools.start_in(text)) is not None:
            if self.finish_reason is not None:
                self.tool_calls = tools.calls_in(text[start:])
            if self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
            return len(text[:start].rstrip())
        if self.finish_reason is not None:
            return len(text)
        if tools is not None:
            return len(text[: _start_of_partial(text, self._given, [tools.opening])].rstrip())
        return _start_of_partial(text, self._given, self._stop)

    def completion(self) -> Completion:
        request = self.request
        return Completion(
            self._text[: self._given],
            self.finish_reason,
            request.ids[: self.generated],
            request.logprobs[: self.generated],
            self.tool_calls,
            request.prompt_length,
        )


def _start_of_partial(text: str, first: int, endings: Sequence[str]) -> int:
    """Returns the first position, from `first` on, where the rest of the text is the start of one of the endings."""
    starts = (i for i in range(first, len(text)) if any(ending.startswith(text[i:]) for ending in endings))
    return next(starts, len(text))


def stream_outputs(engine: Engine, outputs: Sequence[Output]) -> Iterator[tuple[Output, str]]:
    """Runs the requests, and yields each new piece of text. Closing the iterator cancels them."""
    by_request = {output.request: output for output in outputs}
    try:
        for output in outputs:
            output.start()
        for request in engine.run():  # which may also have a request of another stream that was left unfinished
            if request in by_request and (piece := by_request[request].take()):
                yield by_request[request], piece
        for output in outputs:  # another stream may have run it, or it may have needed no step
            if piece := output.take():
                yield output, piece
    finally:
        for output in outputs:
            output.cancel()


def stream_text(engine: Engine, output: Output) -> Iterator[str]:
    """For callers who get only the text, and so need a warning if it was cut short."""
    for _, piece in stream_outputs(engine, [output]):
        yield piece
    notify_if_cut([output])


def count_tiles(outputs: Iterable[Output]) -> int:
    """Returns how many tiles of images the outputs hold in memory. Several may share the same ones."""
    held = [output.request.images.images for output in outputs if output.request.images is not None]
    return sum({id(tiles): len(tiles) for tiles in held}.values())


def notify_if_cut(outputs: Sequence[Output]) -> None:
    cut = [x.request for x in outputs if x.finish_reason == "length" and x.request.sampler.can_end]
    for limit, count in Counter(request.max_tokens for request in cut).items():
        notify(count, "output", f"stopped at the limit of {limit:,} tokens (see --max-tokens)")
