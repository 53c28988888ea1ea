"""The `chat` command."""

import argparse
import sys
from collections.abc import Iterator

from fastseq.cli.generating import add_sampling, load_generator, sampling_options
from fastseq.cli.options import FileErrors, add_encoding, add_model, checkpoint_of, input_lines, write
from fastseq.io.parsing import Json
from fastseq.notices import adding_up_notices
from fastseq.tasks.language.chat import DEFAULT_TOKENS, Chat
from fastseq.training.report import tell


def add_chat(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a model tuned for chat")
    summary = "a system message, which tells the model how to behave (default: the chat template's own, if any)"
    parser.add_argument("--system", metavar="TEXT", help=summary)
    add_sampling(parser, DEFAULT_TOKENS, "a message", "the model's, or greedy")
    add_encoding(parser)
    parser.set_defaults(action=_chat)


def _messages(encoding: str) -> Iterator[str]:
    if not (sys.stdin is not None and sys.stdin.isatty()):
        yield from (line for lines in input_lines(encoding) for line in lines)
        return
    end = "Ctrl-Z then Enter" if sys.platform == "win32" else "Ctrl-D"
    tell(f"Type a message and press Enter. /new starts a new chat, Ctrl-C stops an answer, and {end} exits.")
    while True:
        try:
            yield input("> ")
        except EOFError:
            write("\n")
            return


def _chat(options: argparse.Namespace) -> None:
    chosen = sampling_options(options)
    generator = load_generator(checkpoint_of(options), options)
    chat = Chat(generator, options.system)
    chat.stream("", options.max_tokens, **chosen)  # validate the options before reading input
    errors = FileErrors()
    for text in _messages(options.encoding):
        if text.strip() == "/new":
            chat = Chat(generator, options.system)
        elif text.strip():
            with adding_up_notices():
                _answer(chat, text, options.max_tokens, chosen, errors)
    errors.fail_if_any("messages")


def _answer(chat: Chat, text: str, max_tokens: int, chosen: Json, errors: FileErrors) -> None:
    try:
        for piece in chat.stream(text, max_tokens, **chosen):
            write(piece)
    except ValueError as error:  # the message is refused, and the chat goes on without it
        errors.note(error)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    write("\n")
