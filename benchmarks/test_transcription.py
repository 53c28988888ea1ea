"""Ten minutes of speech, from the file to timed text, beside faster-whisper and transformers. Run it with -s."""

import dataclasses
import difflib
import functools
from itertools import accumulate

import numpy as np
import pytest

import fastseq
from benchmarks.checkpoints.cases import WHISPER
from benchmarks.checkpoints.inputs import TinyInputs
from benchmarks.speech.job import FASTER_WHISPER, SpeechJob
from benchmarks.speech.recordings import VOICES, Recording, record_sentences, write_wav
from benchmarks.timing import record, require_package, timed_by_worker
from benchmarks.worker import Worker
from fastseq.backends.cpu.precision import has_bf16
from fastseq.data.metrics import split_words, word_error_rate

FASTSEQ = "fastseq", "fastseq-bf16", "fastseq-beam"
SETTINGS = [(x, weights) for weights in ("float32", "int8") for x in (*FASTSEQ, *FASTER_WHISPER)]
SETTINGS += [("transformers", "float32"), ("transformers-bf16", "float32")]
MOST_WORD_ERRORS = 0.3  # of fastseq. It is only meant to catch a broken run; compare the printed rates.
MOST_CUE_ERROR = 1.0  # seconds
MOST_GROWTH = 1.05  # of the peak memory, from ten minutes to an hour


@pytest.fixture(scope="module")
def prepared(pytestconfig, tmp_path_factory):
    """Returns the model and the recording for a voice."""

    @functools.cache
    def prepare(voice):
        folder = tmp_path_factory.mktemp("speech")
        if not pytestconfig.getoption("tiny"):
            return WHISPER, record_sentences(voice, folder, 600)
        inputs = TinyInputs(WHISPER, folder)
        path = write_wav(folder / "beeps.wav", inputs.speech().samples, 5)
        with Worker(SpeechJob("reference", inputs.model, "float32", path, 1)) as worker:
            worker.ask("step")
            starts, texts = zip(*worker.ask("cues"), strict=True)
        return inputs.model, Recording(path, list(texts), list(starts))

    return prepare


def cue_errors(cues, recording):
    """Returns how far each cue that begins with a sentence's first word starts from that sentence."""

    def words_and_starts(starts, texts):
        words = list(map(split_words, texts))
        return [word for some in words for word in some], dict(zip(accumulate([0, *map(len, words)]), starts))  # noqa: B905

    wanted, true_starts = words_and_starts(recording.starts, recording.sentences)
    found, starts = words_and_starts(*zip(*cues, strict=True))
    blocks = difflib.SequenceMatcher(None, wanted, found, autojunk=False).get_matching_blocks()
    pairs = [(i + k, j + k) for i, j, size in blocks if size > 1 for k in range(size)]
    return np.array([abs(starts[j] - true_starts[i]) for i, j in pairs if i in true_starts and j in starts])


@timed_by_worker
@pytest.mark.parametrize(("library", "weights"), SETTINGS)
@pytest.mark.parametrize("voice", VOICES)
def test_transcription(benchmark, voice, library, weights, prepared, pytestconfig):
    is_tiny = pytestconfig.getoption("tiny")
    if is_tiny and (voice, library, weights) != ("espeak", "fastseq", "float32"):
        pytest.skip("the tiny model is compared only with the reference backend")
    if library.endswith("bf16") and not has_bf16():
        pytest.skip("this processor has no bfloat16")
    require_package(library.partition("-")[0] if library not in FASTER_WHISPER else "faster_whisper")
    model, recording = prepared(voice)
    job = SpeechJob(library, model, weights, recording.path, fastseq.get_num_threads())
    with Worker(job) as worker:
        worker.ask("convert")
    with Worker(job) as worker:
        worker.ask("load")
        is_quick = library.startswith(("fastseq", "faster-whisper-batched")) and not library.endswith("beam")
        rounds = 3 if is_quick else 1
        title = f"whisper-tiny transcribes ten minutes of {voice}, {weights}"
        record(benchmark, functools.partial(worker.ask, "timed_step"), title, rounds)
        cues = worker.ask("cues")
        megabytes = worker.ask("peak_megabytes")
        assert not library.startswith("fastseq") or worker.ask("kernel_calls") > 0
    rate = word_error_rate([" ".join(text for _, text in cues)], [" ".join(recording.sentences)]).rate
    errors = cue_errors(cues, recording)
    late = int((errors > MOST_CUE_ERROR).sum())
    print(
        f"\n{voice}, {library}, {weights}: WER {rate:.2%}, {megabytes} MB; {len(recording.starts)} sentences, ", end=""
    )
    print(f"{len(errors)} cues begin one, {late} are over 1 s off, and the worst by {errors.max(initial=0):.2f} s")
    benchmark.extra_info |= {"word_error_rate": rate, "cues_off": late, "peak_megabytes": megabytes}
    if library.startswith("fastseq"):
        assert rate <= (0 if is_tiny else MOST_WORD_ERRORS) and len(errors) and not late
    benchmark.extra_info["checked"] = True


def test_an_hour_takes_no_more_memory(prepared, pytestconfig, tmp_path):
    if pytestconfig.getoption("tiny"):
        pytest.skip("it needs the real model")
    model, recording = prepared("espeak")
    short = SpeechJob("fastseq-bf16", model, "int8", recording.path, fastseq.get_num_threads())
    hour = write_wav(tmp_path / "hour.wav", fastseq.read_audio(recording.path), 6)
    peaks = []
    for job in short, dataclasses.replace(short, path=hour):
        with Worker(job) as worker:
            worker.ask("step")
            peaks.append(worker.ask("peak_megabytes"))
    if None in peaks:
        pytest.skip("only Linux reports the peak memory")
    print(f"\nten minutes take {peaks[0]:.0f} MB, and an hour {peaks[1]:.0f} MB")
    assert peaks[1] <= MOST_GROWTH * peaks[0]
