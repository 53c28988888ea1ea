"""Generates an output for each example of a file, in order, and in memory that does not grow with the file."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from fastseq.data.chat_images import listed_images, refuse_missing_images, with_listed_images
from fastseq.data.records import Record
from fastseq.generation.engine import MAX_BATCH
from fastseq.generation.request import Logprob
from fastseq.io.parsing import Json
from fastseq.tasks.language.outputs import Output, count_tiles, notify_if_cut
from fastseq.tasks.language.prompter import Prompt, Prompter
from fastseq.tokenizer.token_bytes import token_bytes

# The options that the command line sets, and that an example may set for itself.
OPTIONS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "logprobs", "no_repeat_ngram_size"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "stop", "json_schema", "regex", "choices"),
)
TOOL_OPTIONS = "tools", "tool_choice", "parallel_tool_calls"
RESULTS = "generated_text", "finish_reason", "token_logprobs", "generated_tool_calls", "error"
FORMS = "stop", "json_schema", "regex", "choices"  # an example that sets one replaces all of the command's
TEXT_FIELDS = "stop", "regex", "tool_choice"  # a string in any other option is JSON, as in a cell of a table
# The options of other programs and of Python, which must not pass for ordinary fields.
REFUSED = (
    *("n", "logit_bias", "response_format", "top_logprobs", "max_completion_tokens"),
    *("max_new_tokens", "do_sample", "template_variables", "video", "videos", "audio", "audios"),
)
MOST_TILES = 256  # of images, after which no further example starts; each takes up to a megabyte
MOST_AHEAD = 16 * MAX_BATCH  # finished examples that may wait for an earlier one


class Pending(NamedTuple):
    record: Record
    output: Output | ValueError


def complete_records(
    prompter: Prompter, records: Iterable[Record], options: Json, on_error: Callable[[Exception], None]
) -> Iterator[Json]:
    """Yields each record's fields with its result. One that cannot be answered gets an "error", and the rest go on."""
    pending: deque[Pending] = deque()
    running: list[Output] = []

    def step() -> Iterator[Json]:
        prompter.engine.step()
        for output in running:
            output.take()
        running[:] = [output for output in running if output.finish_reason is None]
        while pending and pending[0].output not in running:
            yield _result(prompter, *pending.popleft(), on_error)

    unreadable = None
    try:
        for index, record in enumerate(records):
            output = _output_for(prompter, record, options, index)
            pending.append(Pending(record, output))
            if isinstance(output, Output):
                output.start()
                running.append(output)
            while len(running) >= MAX_BATCH or len(pending) >= MOST_AHEAD or count_tiles(running) >= MOST_TILES:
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
        if own.keys() & FORMS:
            options = {key: value for key, value in options.items() if key not in FORMS}
        chosen = options | own | {"template_variables": variables}
        output = prompter.output(prompt, chosen.pop("max_tokens"), chosen, 0 if "seed" in own else index, record.folder)
        if prompter.tiler is not None and output.request.images is None:
            refuse_missing_images(record)
        return output
    except (ValueError, TypeError, IndexError, OSError) as error:
        return record.fault(str(error).removeprefix(f"{record.place}: "))


def _option(record: Record, key: str) -> Any:
    """Returns None for a field that is absent or blank."""
    value = record.get(key)
    if not isinstance(value, str) or (value and key in TEXT_FIELDS):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError:
        raise ValueError(f"its {key!r} must be a number or other JSON, not {value[:40]!r}") from None


def _read(record: Record) -> tuple[Prompt, Json]:
    """Returns the example's prompt, and the options that it sets."""
    for key in RESULTS:
        if key in record.fields:
            raise ValueError(f"it already has a field {key!r}, which the result would replace")
    for key in REFUSED:
        if record.peek(key) not in (None, "", []):
            raise ValueError(f"its {key!r} is not an option of an example; use one that is, or rename the field")
    own = {key: value for key in (*OPTIONS, *TOOL_OPTIONS) if (value := _option(record, key)) is not None}
    documents = _option(record, "documents")
    own["template_variables"] = dict(_option(record, "chat_template_kwargs") or {})
    own["template_variables"] |= {"documents": documents} if documents else {}

    messages = _option(record, "messages")
    if messages is not None and record.peek("prompt"):
        raise ValueError("it has both a 'prompt' and 'messages'")
    prompt = record.get("prompt") if messages is None else messages
    if not isinstance(prompt, list):
        prompt = record.text("prompt", may_be_empty=True)
    if isinstance(prompt, str) and (record.get("system") or listed_images(record)):
        prompt = [{"role": "user", "content": prompt}]
    if record.get("system"):
        prompt = [{"role": "system", "content": record.text("system")}, *prompt]
    if isinstance(prompt, list):
        prompt = with_listed_images(record, prompt)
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
