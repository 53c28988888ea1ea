"""The bodies of responses to /v1/completions and /v1/chat/completions, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator

from fastseq.io.parsing import Json
from fastseq.serving.errors import ApiError
from fastseq.serving.scheduler import Job
from fastseq.tasks.language.batch import logprob_json
from fastseq.tokenizer.token_bytes import token_bytes
from fastseq.tokenizer.tokenizer import Tokenizer


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


class TextReply:
    kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, choices_per_prompt: int) -> None:
        self._job = job
        self._tokenizer = tokenizer
        self._prompt_tokens = sum(output.request.prompt_length for output in job.outputs[::choices_per_prompt])
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._reported = [0] * len(job.outputs)  # for each output, the tokens whose log-probabilities have been sent
        self._offsets = [0] * len(job.outputs)  # and their characters

    async def whole(self) -> Json:
        async for _ in self._job.pieces():
            pass
        choices = [self._choice(i, self._whole_part(i), is_last=True) for i in range(len(self._job.outputs))]
        return self._head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": self.chunk_kind}
        indices = range(len(self._job.outputs))
        try:
            if (first := self._first_part()) is not None:
                for i in indices:
                    yield _event(head | {"choices": [{"index": i, **first, "logprobs": None, "finish_reason": None}]})
            async for i, piece in self._job.pieces():
                yield _event(head | {"choices": [self._choice(i, self._next_part(piece), is_last=False)]})
        except ApiError as error:
            yield _event(error.body())
            return
        for i in indices:
            yield _event(head | {"choices": [self._choice(i, self._last_part(i), is_last=True)]})
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        generated = sum(output.generated for output in self._job.outputs)
        total = self._prompt_tokens + generated
        return {"prompt_tokens": self._prompt_tokens, "completion_tokens": generated, "total_tokens": total}

    def _choice(self, i: int, part: Json, is_last: bool) -> Json:
        output = self._job.outputs[i]
        logprobs = None
        if output.request.sampler.logprobs is not None:
            new = output.request.logprobs[self._reported[i] : output.generated]
            self._reported[i] += len(new)
            logprobs = self._logprobs(i, [logprob_json(logprob, token_bytes(self._tokenizer)) for logprob in new])
        return {"index": i, **part, "logprobs": logprobs, "finish_reason": output.finish_reason if is_last else None}

    def _logprobs(self, i: int, tokens: list[Json]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[i])
            self._offsets[i] += sum(byte & 0xC0 != 0x80 for byte in token["bytes"])  # the bytes that begin a character
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            # Parts of characters are all spelled alike, and in this order the most likely of them is kept.
            "top_logprobs": [{x["token"]: x["logprob"] for x in token["top_logprobs"][::-1]} for token in tokens],
            "text_offset": offsets,
        }

    def _whole_part(self, i: int) -> Json:
        return {"text": self._job.outputs[i].completion().text}

    def _first_part(self) -> Json | None:
        return None

    def _next_part(self, piece: str) -> Json:
        return {"text": piece}

    def _last_part(self, i: int) -> Json:
        return {"text": ""}


class ChatReply(TextReply):
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def _logprobs(self, i: int, tokens: list[Json]) -> Json:
        return {"content": tokens}

    def _tool_calls(self, i: int) -> list[Json]:
        calls = self._job.outputs[i].tool_calls
        functions = [{"name": x.name, "arguments": json.dumps(x.arguments, ensure_ascii=False)} for x in calls]
        return [{"id": uuid.uuid4().hex[:9], "type": "function", "function": function} for function in functions]

    def _whole_part(self, i: int) -> Json:
        text = self._job.outputs[i].completion().text
        if calls := self._tool_calls(i):
            return {"message": {"role": "assistant", "content": text or None, "tool_calls": calls}}
        return {"message": {"role": "assistant", "content": text}}

    def _first_part(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}}

    def _next_part(self, piece: str) -> Json:
        return {"delta": {"content": piece}}

    def _last_part(self, i: int) -> Json:
        calls = [call | {"index": index} for index, call in enumerate(self._tool_calls(i))]
        return {"delta": {"tool_calls": calls} if calls else {}}
