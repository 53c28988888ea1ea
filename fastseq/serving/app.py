"""Puts the endpoints behind the guard, and runs them on uvicorn."""

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Route

from fastseq.serving.errors import ApiError, error_response
from fastseq.serving.guard import Guard
from fastseq.serving.service import Service

SHUTDOWN_SECONDS = 5  # that running requests get after Ctrl-C


def make_server(service: Service, api_key: str | None) -> uvicorn.Server:
    """Its `run` takes the sockets to listen on. It logs neither requests nor their text."""
    routes = [
        Route("/v1/chat/completions", service.chat, methods=["POST"]),
        Route("/v1/completions", service.completions, methods=["POST"]),
        Route("/v1/embeddings", service.embeddings, methods=["POST"]),
        Route("/v1/models", service.models),
        Route("/v1/models/{name:path}", service.model),
    ]
    handlers = dict.fromkeys([ApiError, HTTPException, Exception], error_response)
    app = Starlette(routes=routes, middleware=[Middleware(Guard, api_key)], exception_handlers=handlers)
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
