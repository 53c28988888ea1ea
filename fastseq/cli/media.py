"""The commands for images and audio: `classify` with a ViT, `detect` and `transcribe`."""

import argparse
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from fastseq import checks
from fastseq.cli.options import FileErrors, add_model, checkpoint_of, load_task, tsv_line, write
from fastseq.data import audio, images
from fastseq.data.lines import printable
from fastseq.extras import require
from fastseq.files import files_in, write_atomically
from fastseq.tasks.classification.classifier import LabellingTask, Prediction
from fastseq.tasks.meter import Meter
from fastseq.tasks.speech import subtitles
from fastseq.tasks.speech.segments import Segment, joined_text
from fastseq.tasks.speech.transcriber import Transcriber
from fastseq.tasks.vision.classifier import ImageClassifier
from fastseq.tasks.vision.detector import DEFAULT_THRESHOLD, Detector
from fastseq.training.report import tell
from fastseq.weights.packing import packed

DRAWN_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
DRAWN_NAME = re.compile(r"\.boxes\d*\.jpg$")
SOFTWARE_TAG = 0x0131  # the EXIF tag that names the program which wrote a file
DRAWN_BY = "fastseq detect"
MIN_IMAGES_TO_PACK = 8  # packing the weights pays off from this many images
TRANSCRIPT_SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}


def _add_files(parser: argparse.ArgumentParser, family: str, files: str) -> None:
    add_model(parser, f"a {family} model")
    parser.add_argument("files", nargs="+", metavar="FILE", help=f"{files}, or folders to search for them at any depth")


def top_of(classifier: LabellingTask, options: argparse.Namespace) -> int:
    usual = len(classifier.labels) if classifier.is_regression else 1
    return checks.whole_number("top", usual if options.top is None else options.top, 1)


def label_fields(predictions: Iterable[Prediction]) -> list[str]:
    return [field for label, probability in predictions for field in (label, f"{probability:.4f}")]


def _expanded(
    names: Sequence[str], errors: FileErrors, suffixes: Sequence[str], others: Sequence[str] = ()
) -> list[str]:
    """Replaces each folder with the files in it. `others` cannot be read, and are listed so that they get an error."""
    paths: list[str] = []
    for name in names:
        try:
            is_folder = name and Path(name).is_dir()
            paths += map(str, files_in(name, suffixes, others)) if is_folder else [name]
        except (OSError, ValueError) as error:
            errors.note(error)
    return paths


def _write_each(paths: Sequence[str], lines_of: Callable[[str], Iterable[str]], errors: FileErrors) -> None:
    def lines(path: str) -> Iterator[str]:
        try:
            yield from lines_of(path)  # errors in writing a line are not caught here
        except (OSError, ValueError) as error:
            errors.note(error)

    meter = Meter(len(paths), "files", tell)
    for done, path in enumerate(paths):
        meter.at(done)
        for line in lines(path):
            write(line)
    errors.fail_if_any()


def _packed_if_many(model: object, paths: Sequence[str]) -> AbstractContextManager[None]:
    return packed(model) if len(paths) >= MIN_IMAGES_TO_PACK else nullcontext()


def classify(classifier: ImageClassifier, options: argparse.Namespace) -> None:
    if not options.files:
        raise ValueError(f"{options.model} labels images; name their files, or folders of them")
    top = top_of(classifier, options)
    errors = FileErrors()
    paths = _expanded(options.files, errors, images.SUFFIXES, images.UNREADABLE)

    def lines_of(path: str) -> Iterator[str]:
        yield tsv_line(path, *label_fields(classifier.rank([path], top)[0]))

    with _packed_if_many(classifier._model, paths):
        _write_each(paths, lines_of, errors)


def add_detect(parser: argparse.ArgumentParser) -> None:
    _add_files(parser, "DETR", "images")
    summary = f"report only the objects whose probability is above P (default: {DEFAULT_THRESHOLD})"
    parser.add_argument("--threshold", type=float, default=DEFAULT_THRESHOLD, metavar="P", help=summary)
    summary = (
        "draw the boxes on each image, and save it in this folder as NAME.boxes.jpg, with a number if names clash. For "
        "one image, this may be a .png or .jpg file. Only files that detect wrote are overwritten (default: no drawing)"
    )
    parser.add_argument("--out", metavar="DIR", help=summary)
    parser.set_defaults(action=_detect)


def _may_replace(path: Path) -> bool:
    """Returns whether the path is free, or holds an image written by `detect`. Nothing else may be overwritten."""
    try:
        with require("PIL.Image").open(path, formats=["JPEG", "PNG"]) as image:
            return image.getexif().get(SOFTWARE_TAG) == DRAWN_BY
    except Exception:  # each decoder raises its own exception types
        return not os.path.lexists(path)


def _drawn_names(paths: Sequence[str], out: Path) -> dict[str, Path]:
    """Chooses an output path for each image that differs from every input and from every other output."""
    taken = {os.path.realpath(path).casefold() for path in paths}

    def take(name: Path) -> bool:
        key = os.path.realpath(name).casefold()
        is_free = key not in taken and _may_replace(name)
        taken.add(key)
        return is_free

    if out.suffix.lower() in images.SUFFIXES and not out.is_dir():
        if len(paths) > 1 or out.suffix.lower() not in DRAWN_FORMATS:
            raise ValueError(f"--out must be a folder, or for one image a .png or a .jpg, not {out}")
        if not take(out):
            raise FileExistsError(f"{out} is a file of your own, and would be lost; choose another --out")
        return dict.fromkeys(paths, out)
    names = {}
    for path in dict.fromkeys(paths):
        choices = (out / f"{Path(path).stem}.boxes{count if count > 1 else ''}.jpg" for count in itertools.count(1))
        names[path] = next(filter(take, choices))
    return names


def _detect(options: argparse.Namespace) -> None:
    checks.number("threshold", options.threshold, 0, 1)
    errors = FileErrors()
    paths = _expanded(options.files, errors, images.SUFFIXES, images.UNREADABLE)
    paths = [path for path in paths if path in options.files or not DRAWN_NAME.search(path)]
    drawn_names = {} if options.out is None else _drawn_names(paths, Path(options.out))
    detector = load_task(Detector, checkpoint_of(options), options)

    def lines_of(path: str) -> Iterator[str]:
        image = images.as_image(path)
        found = detector.detect(image, options.threshold)
        for label, probability, box in found:
            yield tsv_line(path, label, f"{probability:.4f}", *(f"{edge:.1f}" for edge in box))
        if not found:
            tell(printable(f"{path}: no object is likelier than {options.threshold:g}"))
        if name := drawn_names.get(path):
            content = io.BytesIO()
            exif = require("PIL.Image").Exif()
            exif[SOFTWARE_TAG] = DRAWN_BY
            detector.draw(image, found).save(content, DRAWN_FORMATS[name.suffix.lower()], quality=90, exif=exif)
            name.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(name, content.getvalue())
            tell(printable(f"{path}: wrote {name}"))

    with _packed_if_many(detector._model, paths):
        _write_each(paths, lines_of, errors)


def add_transcribe(parser: argparse.ArgumentParser) -> None:
    _add_files(parser, "Whisper", "audio or video files")
    summary = "the spoken language, such as en or ja (default: the model's setting, or else detected for each line)"
    parser.add_argument("--language", metavar="CODE", help=summary)
    summary = "whether to translate the speech into English (default: the model's setting, or else no)"
    parser.add_argument("--translate", action=argparse.BooleanOptionalAction, help=summary)
    summary = (
        "text has a line for each segment, srt and vtt are subtitles, and json has a line for each file "
        "(default: as the name of --out ends, or else text)"
    )
    parser.add_argument("--format", choices=list(TRANSCRIPT_SUFFIXES), help=summary)
    parser.add_argument(
        "--times", action="store_true", help="prefix each line of text with its start and end in seconds"
    )
    summary = "give each word's times: json lists them, and the other formats get a line or a cue for each word"
    parser.add_argument("--words", action="store_true", help=summary)
    summary = (
        "whether to decode with timestamp tokens; turn this off for a model that has forgotten them in fine-tuning "
        "(default: yes, if the model has them)"
    )
    parser.add_argument("--timestamps", action=argparse.BooleanOptionalAction, default=True, help=summary)
    summary = "the beam size; 1 is greedy search, and 5 is slower but often makes fewer errors (default: 1)"
    parser.add_argument("--beam", type=int, default=1, dest="beam_size", metavar="K", help=summary)
    summary = (
        "write a file for each recording in this folder, such as NAME.srt. For one recording, this may be the file's "
        "own name. No file is overwritten (default: standard output)"
    )
    parser.add_argument("--out", metavar="DIR", help=summary)
    parser.set_defaults(action=_transcribe)


def _transcript_names(paths: Sequence[str], options: argparse.Namespace) -> dict[str, Path]:
    """Settles the format, and returns where each transcript goes. It is empty for standard output."""
    out = Path(options.out or "")
    named = next((x for x, suffix in TRANSCRIPT_SUFFIXES.items() if out.suffix.lower() == suffix), None)
    named = None if out.is_dir() else named
    options.format = options.format or named or "text"
    if options.out is None:
        if options.format in ("srt", "vtt") and len(paths) > 1:
            raise ValueError("subtitles need a file for each recording; give a folder as --out")
        return {}
    if named and (len(paths) > 1 or named != options.format):
        raise ValueError(f"--out must be a folder, or for one recording a {TRANSCRIPT_SUFFIXES[options.format]} file")
    names = {path: out if named else out / (Path(path).stem + TRANSCRIPT_SUFFIXES[options.format]) for path in paths}
    owners: dict[str, str] = {}
    for path, name in names.items():
        if os.path.lexists(name):
            raise FileExistsError(f"{name} exists already, and would be lost; remove it, or choose another --out")
        if (owner := owners.setdefault(name.name.casefold(), path)) != path:
            raise ValueError(f"{owner} and {path} would both be written to {name}; give each its own --out")
    return names


def _formatted(path: str, segments: Iterable[Segment], options: argparse.Namespace, named: bool) -> Iterator[str]:
    if options.format == "json":
        listed = list(segments)
        yield subtitles.as_json(path, listed, joined_text(listed, options.translate), options.words)
        return
    if options.words:
        segments = (Segment(*word, segment.language) for segment in segments for word in segment.words)
    if options.format != "text":
        yield from subtitles.as_srt(segments) if options.format == "srt" else subtitles.as_vtt(segments)
        return
    for segment in segments:
        times = [f"{segment.start:.2f}", f"{segment.end:.2f}"] if options.times or options.words else []
        yield tsv_line(*([path] if named else []), *times, text=segment.text)


def _transcribe(options: argparse.Namespace) -> None:
    errors = FileErrors()
    paths = _expanded(options.files, errors, audio.SUFFIXES)
    names = _transcript_names(paths, options)
    transcriber = load_task(Transcriber, checkpoint_of(options), options)
    decoding = {name: getattr(options, name) for name in ("language", "translate", "timestamps", "words", "beam_size")}
    options.translate = transcriber._options(**decoding).translate  # which checks them once, and not for every file
    is_named = not names and (len(options.files) > 1 or paths != options.files)

    def segments_of(path: str, failures: list[Exception]) -> Iterator[Segment]:
        """An error that follows some segments is postponed, so that they are still written."""
        language = None
        try:
            for segment in transcriber.stream(path, progress=True, **decoding):
                if options.language is None and segment.language != language:
                    tell(printable(f"{path}: the language is {segment.language}"))
                language = segment.language
                yield segment
        except (OSError, ValueError) as error:
            if language is None:
                raise
            failures.append(error)
        if language is None:
            tell(printable(f"{path}: no speech"))

    def lines_of(path: str) -> Iterator[str]:
        failures: list[Exception] = []
        lines = _formatted(path, segments_of(path, failures), options, is_named)
        if name := names.get(path):
            content = "".join(lines).encode()
            name.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(name, content)
            tell(printable(f"{path}: wrote {name}"))
        else:
            yield from lines
        if failures:
            raise failures[0]

    _write_each(paths, lines_of, errors)
