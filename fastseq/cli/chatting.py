"""The `chat` command."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from fastseq.cli.generating import add_sampling, load_generator, sampling_options
from fastseq.cli.options import FileErrors, add_encoding, add_model, checkpoint_of, input_lines, write
from fastseq.data.images import as_image
from fastseq.io.parsing import Json
from fastseq.notices import adding_up_notices
from fastseq.tasks.language.chat import DEFAULT_TOKENS, Chat
from fastseq.training.report import tell


def add_chat(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "a model tuned for chat")
    summary = "a system message, which tells the model how to behave (default: the chat template's own, if any)"
    parser.add_argument("--system", metavar="TEXT", help=summary)
    summary = "an image for a vision-language model, which goes with the first message; may be repeated"
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help=summary)
    add_sampling(parser, DEFAULT_TOKENS, "a message", "the model's, or greedy")
    add_encoding(parser)
    parser.set_defaults(action=_chat)


def _messages(encoding: str, reads_images: bool) -> Iterator[str]:
    if not (sys.stdin is not None and sys.stdin.isatty()):
        yield from (line for lines in input_lines(encoding) for line in lines)
        return
    end = "Ctrl-Z then Enter" if sys.platform == "win32" else "Ctrl-D"
    tell(f"Type a message and press Enter. /new starts a new chat, Ctrl-C stops an answer, and {end} exits.")
    if reads_images:
        tell("/image FILE adds an image to your next message.")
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
    images = [as_image(path) for path in options.image]
    chat.stream("", options.max_tokens, **chosen, images=images)  # validate the options before reading input
    reads_images = chat._prompter.tiler is not None
    errors = FileErrors()
    for text in _messages(options.encoding, reads_images):
        command, _, argument = text.strip().partition(" ")
        if text.strip() == "/new":
            chat = Chat(generator, options.system)
            images = []
        elif text.strip() == "/image" and reads_images:
            errors.note(ValueError("/image needs the name of a file"))
        elif command == "/image" and reads_images:
            try:
                images.append(as_image(Path(argument.strip(" '\"")).expanduser()))  # a terminal quotes a dropped file
            except (OSError, ValueError) as error:
                errors.note(error)
        elif text.strip():
            with adding_up_notices():
                _answer(chat, text, options.max_tokens, chosen | {"images": images}, errors)
            images = []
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
