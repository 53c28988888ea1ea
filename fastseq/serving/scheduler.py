"""Steps the engine in the server's event loop, and hands each request the text that it has got."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

from fastseq.generation.engine import Engine
from fastseq.serving.errors import ApiError
from fastseq.tasks.language.outputs import Output, count_tiles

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
        self._has_failed = False

    @property
    def is_finished(self) -> bool:
        return self._has_failed or all(output.finish_reason is not None for output in self.outputs)

    def cancel(self) -> None:
        for output in self.outputs:
            output.cancel()

    def fail(self) -> None:
        """Ends the job after an error that its client did not cause."""
        self.cancel()
        self._has_failed = True
        self._changed.set()

    def collect(self) -> None:
        for i, output in enumerate(self.outputs):
            self._unsent[i] += output.take()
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
        if self._has_failed:
            raise ApiError(500, "generation failed; the server's log has the cause")
        for output in self.outputs:
            if output.finish_reason in ("error", "cancelled"):  # such as when the options leave no token to choose
                raise ApiError(400, str(output.request.error or "the client has left"))


class Scheduler:
    """The kernels already use every core, so a thread of its own would only make the engine compete with the loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._jobs: list[Job] = []
        self._stepping: asyncio.Task[None] | None = None

    @property
    def unfinished(self) -> int:
        return sum(output.finish_reason is None for job in self._jobs for output in job.outputs)

    @property
    def tiles(self) -> int:
        return count_tiles(output for job in self._jobs for output in job.outputs)

    def start(self, job: Job) -> None:
        for output in job.outputs:
            output.start()
        self._jobs.append(job)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())

    async def _step_until_idle(self) -> None:
        while self._jobs:
            try:
                self._engine.step()
                for job in self._jobs:
                    job.collect()
            except Exception:
                logging.getLogger("uvicorn.error").exception("generation failed")
                for job in self._jobs:
                    job.fail()
            self._jobs = [job for job in self._jobs if not job.is_finished]
            for _ in range(TURNS_BETWEEN_STEPS):
                await asyncio.sleep(0)
