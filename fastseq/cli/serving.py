"""The `serve` command. It imports the server only when it runs, since that needs an extra."""

import argparse
import os
import socket
from typing import TYPE_CHECKING

from fastseq import checks
from fastseq.cli.generating import add_image_size, add_speculation, load_generator
from fastseq.cli.options import add_model, checkpoint_of, load_task
from fastseq.extras import require
from fastseq.generation.engine import CACHE_MB
from fastseq.tasks.base import ENCODER, kind_of
from fastseq.tasks.embedding import Embedder
from fastseq.training.report import tell

if TYPE_CHECKING:
    from fastseq.serving.service import Service

MAX_CONTEXT = 8192
MAX_BATCH = 16
MAX_QUEUE = 128


def add_serve(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a language model or a text encoder")
    summary = "the address to listen on; any but loopback needs FASTSEQ_API_KEY (default: 127.0.0.1)"
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help=summary)
    summary = "the port to listen on, or 0 for any free one (default: 8000)"
    parser.add_argument("--port", type=int, default=8000, metavar="N", help=summary)
    parser.add_argument("--name", metavar="NAME", help="the model's name in requests (default: MODEL, as you gave it)")
    add_speculation(parser)
    add_image_size(parser)
    group = parser.add_argument_group("limits")
    summary = f"the most tokens in a prompt and its output together (default: the model's, up to {MAX_CONTEXT:,})"
    group.add_argument("--max-context", type=int, metavar="N", help=summary)
    summary = f"the most outputs that are generated at once (default: {MAX_BATCH})"
    group.add_argument("--max-batch", type=int, default=MAX_BATCH, metavar="N", help=summary)
    summary = f"how many more may wait, before a request gets the status 429 (default: {MAX_QUEUE})"
    group.add_argument("--max-queue", type=int, default=MAX_QUEUE, metavar="N", help=summary)
    summary = f"the megabytes of KV cache to keep for later prompts that begin alike (default: {CACHE_MB})"
    group.add_argument("--cache-mb", type=float, default=CACHE_MB, metavar="MB", help=summary)
    parser.set_defaults(action=_serve)


def _serve(options: argparse.Namespace) -> None:
    for package in "llguidance", "pydantic", "starlette", "uvicorn":
        require(package)
    from fastseq.serving.app import make_server
    from fastseq.serving.guard import is_loopback

    api_key = os.environ.get("FASTSEQ_API_KEY", "").strip() or None
    if api_key is None and not is_loopback(options.host):
        raise ValueError(f"to listen on {options.host!r}, which others may reach, set FASTSEQ_API_KEY to a secret")
    port = checks.whole_number("--port", options.port, 0, 65535)
    is_ipv6 = ":" in options.host
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    with socket.create_server((options.host, port), family=family) as listener:  # so that a busy port fails at once
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # each token is sent as soon as it is known
        service = _service(options)
        server = make_server(service, api_key)
        host = f"[{options.host}]" if is_ipv6 else options.host
        tell(f"serving {service.name} at http://{host}:{listener.getsockname()[1]}/v1")
        server.run([listener])


def _service(options: argparse.Namespace) -> "Service":
    from fastseq.serving.embedding import EmbeddingService
    from fastseq.serving.generation import GenerationService

    name = options.name or options.model
    max_batch = checks.whole_number("--max-batch", options.max_batch, 1)
    capacity = max_batch + checks.whole_number("--max-queue", options.max_queue, 0)
    if kind_of(checkpoint := checkpoint_of(options)) == ENCODER:
        if options.draft is not None or options.max_context is not None or options.image_size is not None:
            raise ValueError(
                "--draft, --max-context and --image-size are for a language model, and not for a text encoder"
            )
        return EmbeddingService(load_task(Embedder, checkpoint, options), name, capacity)
    generator = load_generator(checkpoint, options)
    max_len = getattr(generator._model, "max_len", None)
    context = min(max_len or MAX_CONTEXT, MAX_CONTEXT) if options.max_context is None else options.max_context
    checks.whole_number("--max-context", context, 2, max_len or 1_000_000)
    return GenerationService(generator._prompter(max_batch, options.cache_mb), name, capacity, context)
