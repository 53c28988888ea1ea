"""Generates an output for each example of a file, in order, and in memory that does not grow with the file."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from fastseq.data.records import Record
from fastseq.generation.engine import MAX_BATCH
from fastseq.generation.request import Logprob, Request
from fastseq.io.parsing import Json
from fastseq.tasks.language.outputs import Output, notify_if_cut
from fastseq.tasks.language.prompter import Prompt, Prompter
from fastseq.tokenizer.token_bytes import token_bytes

# The options that the command line sets, and that an example may set for itself.
OPTIONS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "logprobs", "no_repeat_ngram_size"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "stop", "json_schema", "regex", "choices"),
)
TOOL_OPTIONS = "tools", "tool_choice", "parallel_tool_calls"
RESULTS = "generated_text", "finish_reason", "token_logprobs", "generated_tool_calls", "error"
OPENAI_KEYS = {"response_format": "json_schema", "max_completion_tokens": "max_tokens", "top_logprobs": "logprobs"}
MOST_AHEAD = 16 * MAX_BATCH  # finished examples that may wait for an earlier one


class Pending(NamedTuple):
    record: Record
    output: Output | ValueError


def complete_records(
    prompter: Prompter, records: Iterable[Record], options: Json, on_error: Callable[[Exception], None]
) -> Iterator[Json]:
    """Yields each record's fields with its result. One that cannot be answered gets an "error", and the rest go on."""
    engine = prompter.engine
    pending: deque[Pending] = deque()
    running: dict[Request, Output] = {}

    def finished_results() -> Iterator[Json]:
        while pending and not (isinstance(x := pending[0].output, Output) and x.request in running):
            yield _result(prompter, *pending.popleft(), on_error)

    def step() -> Iterator[Json]:
        try:
            engine.step()
        except (ValueError, FloatingPointError) as error:  # then the requests that it ended have it as their error
            if not any(request.error is error for request in running):
                raise
        for request, output in list(running.items()):
            output.take()
            if output.finish_reason is not None:
                engine.cancel(request)
                del running[request]
        yield from finished_results()

    unreadable = None
    try:
        for index, record in enumerate(records):
            output = _output_for(prompter, record, options, index)
            pending.append(Pending(record, output))
            if isinstance(output, Output):
                running[engine._submit(output.request)] = output
            while len(running) >= MAX_BATCH or len(pending) >= MOST_AHEAD:
                yield from step()
    except ValueError as error:  # the examples before a damaged line are still answered
        unreadable = error
    while pending:
        yield from step()
    if unreadable is not None:
        raise unreadable


def _output_for(prompter: Prompter, record: Record, options: Json, index: int) -> Output | ValueError:
    try:
        prompt, own = _read(record)
        variables = options.get("template_variables", {}) | own.pop("template_variables")
        chosen = options | own | {"template_variables": variables}
        return prompter.output(prompt, chosen.pop("max_tokens"), chosen, 0 if "seed" in own else index)
    except (ValueError, TypeError, IndexError) as error:
        return record.fault(str(error).removeprefix(f"{record.place}: "))


def _read(record: Record) -> tuple[Prompt, Json]:
    """Returns the example's prompt, and the options that it sets."""
    for key in RESULTS:
        if key in record.fields:
            raise ValueError(f"it already has a field {key!r}, which the result would replace")
    for theirs, ours in OPENAI_KEYS.items():
        if record.peek(theirs) is not None:
            raise ValueError(f"its {theirs!r} is not supported here; give {ours!r}")
    own = {key: value for key in (*OPTIONS, *TOOL_OPTIONS) if (value := record.get(key)) is not None}
    documents = {"documents": record.get("documents")} if record.get("documents") else {}
    own["template_variables"] = dict(record.get("chat_template_kwargs") or {}) | documents

    if record.peek("messages") is not None and record.peek("prompt") is not None:
        raise ValueError("it has both a 'prompt' and 'messages'")
    prompt = record.get("messages") or record.get("prompt")
    if not isinstance(prompt, list):
        prompt = record.text("prompt", may_be_empty=True)
    if record.get("system"):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = [{"role": "system", "content": record.text("system")}, *turns]
    return prompt, own


def _result(
    prompter: Prompter, record: Record, output: Output | ValueError, on_error: Callable[[Exception], None]
) -> Json:
    if isinstance(output, Output) and output.finish_reason == "error":
        output = record.fault(str(output.request.error))
    if isinstance(output, ValueError):
        on_error(output)
        return {"error": str(output), **record.fields}
    notify_if_cut([output])
    completion = output.completion()
    result = {**record.fields, "generated_text": completion.text, "finish_reason": completion.finish_reason}
    if completion.tool_calls:
        result["generated_tool_calls"] = [call._asdict() for call in completion.tool_calls]
    if completion.logprobs:
        spellings = token_bytes(prompter.tokenizer)
        result["token_logprobs"] = [logprob_json(logprob, spellings) for logprob in completion.logprobs]
    return result


def logprob_json(logprob: Logprob, spellings: list[bytes]) -> Json:
    """Returns OpenAI's form of a token's log-probability."""

    def described(token: int, value: float) -> Json:
        spelling = spellings[token] if token < len(spellings) else b""  # a model may have more rows than tokens
        finite = value if math.isfinite(value) else -9999.0
        return {"token": spelling.decode(errors="replace"), "logprob": finite, "bytes": list(spelling)}

    return described(logprob.id, logprob.logprob) | {"top_logprobs": [described(*other) for other in logprob.top]}
