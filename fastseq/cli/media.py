"""The commands for images and audio: `classify` with a ViT, `detect` and `transcribe`."""

import argparse
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType

from fastseq import checks
from fastseq.cli.options import FileErrors, add_model, checkpoint_of, load_task, tsv_line, write
from fastseq.data import audio, images
from fastseq.data.lines import printable
from fastseq.extras import require
from fastseq.files import files_in, write_atomically
from fastseq.tasks.classification.classifier import LabellingTask, Prediction
from fastseq.tasks.meter import Meter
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


def _add_files(parser: argparse.ArgumentParser, family: str, files: str) -> None:
    add_model(parser, f"a {family} model")
    parser.add_argument("files", nargs="+", metavar="FILE", help=f"{files}, or folders to search for them at any depth")


def top_of(classifier: LabellingTask, options: argparse.Namespace) -> int:
    usual = len(classifier.labels) if classifier.is_regression else 1
    return checks.whole_number("top", usual if options.top is None else options.top, 1)


def label_fields(predictions: Iterable[Prediction]) -> list[str]:
    return [field for label, probability in predictions for field in (label, f"{probability:.4f}")]


def _expanded(names: Sequence[str], kind: ModuleType, errors: FileErrors) -> list[str]:
    """Replaces each folder with the files in it. `kind` is the module that reads them, `images` or `audio`."""
    paths: list[str] = []
    for name in names:
        try:
            is_folder = name and Path(name).is_dir()
            paths += map(str, files_in(name, kind.SUFFIXES, kind.UNREADABLE)) if is_folder else [name]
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
    paths = _expanded(options.files, images, errors)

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
    paths = _expanded(options.files, images, errors)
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
    _add_files(parser, "Whisper", "audio files")
    summary = "the spoken language, such as en or ja (default: the model's setting, or else detected for each line)"
    parser.add_argument("--language", metavar="CODE", help=summary)
    summary = "whether to translate the speech into English (default: the model's setting, or else no)"
    parser.add_argument("--translate", action=argparse.BooleanOptionalAction, help=summary)
    summary = (
        "prefix each line with its start and end time in seconds; these are where the audio was split, not word times"
    )
    parser.add_argument("--times", action="store_true", help=summary)
    parser.set_defaults(action=_transcribe)


def _transcribe(options: argparse.Namespace) -> None:
    errors = FileErrors()
    paths = _expanded(options.files, audio, errors)
    transcriber = load_task(Transcriber, checkpoint_of(options), options)
    decoding = {"language": options.language, "translate": options.translate}
    transcriber.stream([0.0], rate=audio.SPEECH_RATE, **decoding)  # validate the options once, not for every file
    is_named = len(options.files) > 1 or paths != options.files

    def lines_of(path: str) -> Iterator[str]:
        language = None
        for segment in transcriber.stream(path, progress=True, **decoding):
            if options.language is None and segment.language != language:
                tell(printable(f"{path}: the language is {segment.language}"))
            language = segment.language
            times = [f"{segment.start:.2f}", f"{segment.end:.2f}"] if options.times else []
            yield tsv_line(*([path] if is_named else []), *times, text=segment.text)
        if language is None:
            tell(printable(f"{path}: no speech"))

    _write_each(paths, lines_of, errors)
