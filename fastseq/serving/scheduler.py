"""Steps the engine in the server's event loop, and hands each request the text that it has got."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

from fastseq.generation.engine import Engine
from fastseq.serving.errors import ApiError
from fastseq.tasks.language.outputs import Output

# An exchange with a client takes several turns of the event loop. With one turn a step, each would wait for a step.
TURNS_BETWEEN_STEPS = 6
PIECE_SECONDS = 0.05  # the least time between two pieces of a stream, since sending one costs much of a step


class Job:
    """The outputs of one HTTP request."""

    def __init__(self, outputs: list[Output]) -> None:
        self.outputs = outputs
        self._unsent = [""] * len(outputs)
        self._changed = asyncio.Event()
        self._next_piece_at = 0.0

    @property
    def is_finished(self) -> bool:
        return all(output.finish_reason is not None for output in self.outputs)

    def collect(self, engine: Engine) -> None:
        for i, output in enumerate(self.outputs):
            self._unsent[i] += output.take()
            if output.finish_reason is not None:
                engine.cancel(output.request)
        now = time.monotonic()
        if self.is_finished or (any(self._unsent) and now >= self._next_piece_at):
            self._next_piece_at = now + PIECE_SECONDS
            self._changed.set()

    async def pieces(self) -> AsyncIterator[tuple[int, str]]:
        """Yields an output's index and its new text. A slow client gets longer pieces, and holds nobody up."""
        while not self.is_finished or any(self._unsent):
            await self._changed.wait()
            self._changed.clear()
            for i in range(len(self.outputs)):
                if piece := self._unsent[i]:
                    self._unsent[i] = ""
                    yield i, piece
        for output in self.outputs:
            if isinstance(error := output.request.error, ValueError | FloatingPointError):
                raise ApiError(400, str(error))
            if output.finish_reason in ("error", "cancelled"):
                raise ApiError(500, "generation failed; the server's log has the cause")


class Scheduler:
    """The kernels already use every core, so a thread of its own would only make the engine compete with the loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: list[Job] = []
        self._stepping: asyncio.Task[None] | None = None

    @property
    def unfinished(self) -> int:
        return sum(output.finish_reason is None for job in self._jobs for output in job.outputs)

    def start(self, job: Job) -> None:
        for output in job.outputs:
            self._engine._submit(output.request)
        self._jobs.append(job)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())

    def cancel(self, job: Job) -> None:
        for output in job.outputs:
            self._engine.cancel(output.request)

    async def _step_until_idle(self) -> None:
        while self._jobs:
            try:
                self._engine.step()
            except (ValueError, FloatingPointError):  # such as a grammar that leaves no token; its client is told
                pass
            except Exception:  # the requests that it ended have it as their error
                logging.getLogger("uvicorn.error").exception("generation failed")
            for job in self._jobs:
                job.collect(self._engine)
            self._jobs = [job for job in self._jobs if not job.is_finished]
            for _ in range(TURNS_BETWEEN_STEPS):
                await asyncio.sleep(0)
