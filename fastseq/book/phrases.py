"""The phrases that the book's utilities print. They are part of a script's output, so they match the user's edition."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeVar


class Phrases(NamedTuple):
    progress: str = "| epoch {} |  iter {} / {} | time {}[s] | {} {:.2f}"
    iterations: str = "iterations (x{})"
    loss: str = "loss"
    perplexity: str = "perplexity"
    evaluating: str = "evaluating perplexity ..."
    not_found: str = "{} is not found"
    percent_done: str = "{:.1f}% done"


KOREAN = Phrases(
    "| 에폭 {} |  반복 {} / {} | 시간 {}[s] | {} {:.2f}",
    "반복 (x{})",
    "손실",
    "퍼플렉서티",
    "퍼플렉서티 평가 중 ...",
    "{}(을)를 찾을 수 없습니다.",
    "{:.1f}% 완료",
)

_in_use = ContextVar("phrases", default=Phrases())  # noqa: B039 (a tuple)
phrases = _in_use.get

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_korean(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def speaking_korean(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        token = _in_use.set(KOREAN)
        try:
            return function(*args, **kwargs)
        finally:
            _in_use.reset(token)

    return speaking_korean
