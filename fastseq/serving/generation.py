"""The endpoints of a language model: /v1/chat/completions and /v1/completions."""

from collections.abc import Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from fastseq import checks
from fastseq.io.parsing import Json
from fastseq.serving.bodies import MOST_CHOICES, ChatBody, CompletionBody, GenerationBody
from fastseq.serving.errors import ApiError
from fastseq.serving.guard import LARGEST_BODY, LARGEST_BODY_WITH_IMAGES
from fastseq.serving.replies import ChatReply, TextReply
from fastseq.serving.scheduler import Job, Scheduler
from fastseq.serving.service import Service, on_disconnect
from fastseq.tasks.language.outputs import Output, count_tiles
from fastseq.tasks.language.prompter import Prompter

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
MOST_TILES = 1024  # of the images in all the unfinished requests; each takes up to a megabyte


class GenerationService(Service):
    def __init__(self, prompter: Prompter, name: str, capacity: int, context: int) -> None:
        super().__init__(name, capacity)
        self._prompter = prompter
        self._context = context
        self._largest_chat = LARGEST_BODY if prompter.tiler is None else LARGEST_BODY_WITH_IMAGES
        self._scheduler = Scheduler(prompter.engine)

    def _load(self) -> int:
        return super()._load() + self._scheduler.unfinished

    async def chat(self, request: Request) -> Response:
        with self._admitted():
            body = await self._read(request, ChatBody, self._largest_chat)
            outputs = await self._in_thread(request, partial(self._chat_outputs, body))
        return await self._answer(request, body, outputs, ChatReply)

    async def completions(self, request: Request) -> Response:
        with self._admitted():
            body = await self._read(request, CompletionBody)
            outputs = await self._in_thread(request, partial(self._text_outputs, body))
        return await self._answer(request, body, outputs, TextReply)

    def _options_of(self, body: GenerationBody) -> Json:
        options = body.options()
        options["seed"] = checks.seed(options.get("seed"))
        if (body.n or 1) > 1:  # greedy decoding would make all the outputs the same
            options.setdefault("temperature", self._prompter.defaults.get("temperature") or 1.0)
        return options

    def _chat_outputs(self, body: ChatBody) -> list[Output]:
        options = self._options_of(body)
        prompt = self._prompter.chat_prompt(body.inline_messages(), options)
        if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
            raise ValueError("give only one of max_tokens and max_completion_tokens")
        max_tokens = self._checked_room(len(prompt.ids), body.max_completion_tokens or body.max_tokens)
        return [self._prompter.chat_output(prompt, max_tokens, options, i) for i in range(body.n or 1)]

    def _text_outputs(self, body: CompletionBody) -> list[Output]:
        options = self._options_of(body)
        is_one = isinstance(body.prompt, str) or (body.prompt and isinstance(body.prompt[0], int))
        prompts: list[str | list[int]] = [body.prompt] if is_one else body.prompt  # type: ignore[assignment,list-item]
        if not 0 < len(prompts) * (body.n or 1) <= MOST_CHOICES:
            raise ValueError(f"the number of prompts, times n, must be from 1 to {MOST_CHOICES}")
        outputs: list[Output] = []
        for prompt in prompts:
            ids = self._prompter.text_ids(prompt, options) if isinstance(prompt, str) else prompt
            checks.host_ids("prompt", ids, len(self._prompter.tokenizer))
            max_tokens = self._checked_room(len(ids), body.max_tokens or COMPLETION_TOKENS)
            for _ in range(body.n or 1):
                outputs.append(self._prompter.text_output(ids, max_tokens, options, len(outputs)))
        return outputs

    def _checked_room(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """Returns the limit of the output, which by default is the rest of the context."""
        if prompt_tokens + (max_tokens or 1) > self._context:
            asked = f"the prompt has {prompt_tokens:,} tokens and the output may have {max_tokens or 1:,}"
            raise ApiError(400, f"{asked}, but the context holds {self._context:,}", "context_length_exceeded")
        return max_tokens or self._context - prompt_tokens

    async def _answer(
        self, request: Request, body: GenerationBody, outputs: list[Output], form: type[TextReply]
    ) -> Response:
        if len(outputs) > self._capacity:
            raise ApiError(400, f"it asks for {len(outputs)} outputs, but the server has room for {self._capacity}")
        self._check_room(len(outputs))
        if count_tiles(outputs) and self._scheduler.tiles >= MOST_TILES:
            raise ApiError(429, "the server has as many images waiting as it has room for; try again", "queue_full")
        job = Job(outputs)
        reply = form(job, self.name, self._prompter.tokenizer, body.n or 1)
        self._scheduler.start(job)
        if body.stream:
            return EventStream(reply, bool(body.stream_options and body.stream_options.include_usage), job.cancel)
        with on_disconnect(request, job.cancel):
            return JSONResponse(await reply.whole())


class EventStream(StreamingResponse):
    """However the response ends, its job is cancelled."""

    def __init__(self, reply: TextReply, with_usage: bool, cancel: Callable[[], None]) -> None:
        super().__init__(
            reply.events(with_usage), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )
        self._cancel = cancel

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with on_disconnect(Request(scope, receive), self._cancel):
                await self.stream_response(send)
        finally:
            self._cancel()
