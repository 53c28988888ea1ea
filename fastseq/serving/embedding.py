"""The endpoint of a text encoder: /v1/embeddings."""

import base64
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from fastseq.serving.bodies import EmbeddingBody
from fastseq.serving.errors import ApiError
from fastseq.serving.service import Service
from fastseq.tasks.embedding import Embedder, normalize_in_place


class EmbeddingService(Service):
    def __init__(self, embedder: Embedder, name: str, capacity: int) -> None:
        super().__init__(name, capacity)
        self._embedder = embedder

    async def embeddings(self, request: Request) -> Response:
        with self._admitted():
            body = await self._read(request, EmbeddingBody)
            return await self._in_thread(request, partial(self._embed, body))

    def _embed(self, body: EmbeddingBody) -> Response:
        embedder = self._embedder
        texts = [body.input] if isinstance(body.input, str) else body.input
        tokens = 0
        sequences = embedder.tokenizer._truncated(embedder._inputs(texts), embedder.max_length)
        for i, (ids, is_truncated) in enumerate(sequences):
            if is_truncated:  # a response has no place to say that a text was cut
                message = f"input {i} has more than the {embedder.max_length:,} tokens that the model reads"
                raise ApiError(400, message, "context_length_exceeded", "input")
            tokens += len(ids)
        vectors = embedder.embed(texts)
        if body.dimensions is not None:
            if body.dimensions > vectors.shape[1]:
                raise ValueError(f"dimensions is {body.dimensions:,}, but the vectors have {vectors.shape[1]:,}")
            vectors = vectors[:, : body.dimensions]
            if embedder.normalize:
                normalize_in_place(vectors)
        as_text = body.encoding_format == "base64"
        values = [base64.b64encode(x.astype("<f4").tobytes()).decode() if as_text else x.tolist() for x in vectors]
        data = [{"object": "embedding", "index": i, "embedding": value} for i, value in enumerate(values)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return JSONResponse({"object": "list", "model": self.name, "data": data, "usage": usage})
