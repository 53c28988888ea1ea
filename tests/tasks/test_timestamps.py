"""Timestamps, word times and subtitles. A scripted Whisper reads tones from its features, and has Whisper's faults."""

import itertools
import json
import os

import numpy as np
import pytest
import srt
import tokenizers
import webvtt

import fastseq
from fastseq import Transcriber
from fastseq.cli import main
from fastseq.generation.decoding import CachedDecoding
from fastseq.io.source import source_of
from fastseq.tasks.speech import decoding, passes, subtitles
from fastseq.tasks.speech.alignment import best_path, split_into_words
from fastseq.tasks.speech.chunks import Chunk
from fastseq.tasks.speech.decoding import _phrases
from fastseq.tasks.speech.rules import LanguageTracker, Options, WhisperRules
from fastseq.tasks.speech.segments import Segment, joined_text
from tests.data.test_audio_files import write
from tests.helpers import FIXTURES

RATE = 16_000
PITCHES = {"one": 300, "two": 600, "stop": 1000, "eins": 1600, "zwei": 2400, "[music]": 4000}
WORDS = ["?", *PITCHES, "thanks"]
MARKS = "endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "nospeech", "notimestamps"
END, START, EN, DE, _, _, _, UNTIMED, FIRST_TIME = range(len(WORDS), len(WORDS) + len(MARKS) + 1)
SIZES = {"d_model": 4, "n_heads": 1, "n_layers": 1, "d_ff": 4, "n_mels": 24, "start_id": START}


def tone(word):
    times = np.arange(int(0.3 * RATE)) / RATE
    return 0.3 * np.sin(2 * np.pi * PITCHES[word] * times) * np.hanning(len(times)) ** 0.5


BANDS = {fastseq.log_mel(tone(word), 24, 30)[:, 15].argmax(): WORDS.index(word) for word in PITCHES}


def recording(*sentences):
    """Each is its start in seconds, its words, and optionally its gain. A word takes 0.3 s, and its pause 0.1."""
    samples = np.zeros(int((sentences[-1][0] + 0.4 * len(sentences[-1][1].split()) + 1) * RATE), np.float32)
    for start, text, *gain in sentences:
        for i, word in enumerate(text.split()):
            samples[int((start + 0.4 * i) * RATE) :][: int(0.3 * RATE)] = tone(word) * np.prod(gain)
    return samples


class Script:
    """The decoding of a batch: for each source, the tokens that it wants to write."""

    def __init__(self, sources):
        self.sources = sources
        self.fed = np.empty((len(sources), 0), int)

    def select(self, rows):
        self.sources = [self.sources[row] for row in rows]
        self.fed = self.fed[rows]

    def step(self, ids):
        self.fed = np.column_stack([self.fed, ids])
        logits = np.zeros((len(ids), FIRST_TIME + 1501), np.float32)
        for row, sentences, fed in zip(logits, self.sources, self.fed, strict=True):
            is_german = bool(sentences) and WORDS[sentences[0][0][0]] in ("eins", "zwei")
            wanted = [START, DE if is_german else EN, 0]
            for words in sentences:
                wanted += [FIRST_TIME + words[0][1], *(token for token, _, _ in words), FIRST_TIME + words[-1][2]]
            if UNTIMED in fed:
                wanted = [*wanted[:3], UNTIMED, *(token for token in wanted[3:] if token < END)]
            token = [*wanted, END][min(len(fed), len(wanted))]
            row[token] = 30
            row[FIRST_TIME] += 15  # if the wanted start is too late
            if token == WORDS.index("[music]"):  # when that is suppressed, it invents a word, and is unsure of it
                row[:END] = np.maximum(row[:END], 20)
                row[WORDS.index("thanks")] += 0.1
        return logits


class Scripted(fastseq.Whisper):
    """It stops at a sentence that ends after `stops_at` seconds, and passes over those far below the loudest."""

    stops_at = 30

    def __init__(self):
        super().__init__(FIRST_TIME + 1501, n_positions=1500, **SIZES)
        self.generation = {"skip_ids": [WORDS.index("[music]")]}
        self.heard = []  # the sentences of each source

    def _sentences(self, features):
        levels = features.max(axis=0)
        frames = np.flatnonzero(levels > levels.max() - 0.25)  # within 10 dB
        sentences = []
        for run in np.split(frames, np.flatnonzero(np.diff(frames) > 3) + 1):
            word = BANDS.get(features[:, run].mean(axis=1).argmax(), 0), run[0] // 2, run[-1] // 2 + 1
            if not sentences or word[1] - sentences[-1][-1][2] > 15:
                sentences.append([])
            sentences[-1].append(word)
        return [words for i, words in enumerate(sentences) if not i or words[-1][2] <= 50 * self.stops_at]

    def _encoded(self, features):
        """Each step holds the number of its source, and its own."""
        self.heard.append(self._sentences(features))
        return np.column_stack([np.full(1500, len(self.heard) - 1), np.arange(1500.0)])

    def script(self, memory):
        encoded = np.split(memory.rows.astype(int), memory.seq.offsets[1:-1])
        return Script([[words for words in self.heard[x[0, 0]] if words[0][1] in x[:, 1]] for x in encoded])

    def _cross_attention_weights(self, encoded, ids, heads):
        weights = np.zeros((1, len(ids), 1500), np.float32)
        for row, (_, start, end) in zip(weights[0, 3:], itertools.chain(*self.heard[int(encoded[0, 0])]), strict=False):
            row[start:end] = 1 / (end - start)
        return weights


@pytest.fixture(autouse=True)
def follow_the_script(monkeypatch):
    def start(model, xs, memory):
        return model.script(memory) if isinstance(model, Scripted) else CachedDecoding(model, xs, memory=memory)

    monkeypatch.setattr(decoding, "CachedDecoding", start)


def scripted(own_heads=True, model=None):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens([f"<|{mark}|>" for mark in MARKS])
    model = model or Scripted()
    source_of(model).generation = {"alignment_heads": [[0, 0]]} if own_heads else {}
    return Transcriber(model, fastseq.Tokenizer(inner, {"eos_token": "<|endoftext|>"}))


def assert_transcribed(transcriber, sentences, **options):
    found = transcriber.transcribe(recording(*sentences), rate=RATE, **options).segments
    assert [segment.text for segment in found] == [text for _, text, *_ in sentences]
    assert [segment.start for segment in found] == pytest.approx([start for start, *_ in sentences], abs=0.15)
    ends = [start + 0.4 * len(text.split()) - 0.1 for start, text, *_ in sentences]
    assert [segment.end for segment in found] == pytest.approx(ends, abs=0.15)
    return found


@pytest.mark.parametrize("own_heads", [True, False])
@pytest.mark.parametrize("stops_at", [30, 11])
def test_segments_start_with_their_sentences_across_the_ends_of_windows(stops_at, own_heads):
    random = np.random.default_rng(0)
    starts = 3 + np.cumsum(random.choice([2.7, 3.3, 4.1, 9], 40))
    sentences = [(start, " ".join(random.choice(["one", "two", "stop"], random.integers(1, 6)))) for start in starts]
    transcriber = scripted(own_heads)
    transcriber.model.stops_at = stops_at
    assert_transcribed(transcriber, sentences)


def test_a_beam_finds_the_text_that_greedy_search_misses(monkeypatch):
    step = Script.step

    def misleading(self, ids):
        """A first "two" looks a little less likely than "one", after which the model is lost for a step."""
        logits = step(self, ids)
        if self.fed.shape[1] == 4:
            logits[logits[:, 2] == 30, 1] = 30.1
        if self.fed.shape[1] == 5:
            logits[self.fed[:, 4] == 1, :END] = 29.9
        return logits

    monkeypatch.setattr(Script, "step", misleading)
    sentences = [(0.5, "two stop"), (3, "two"), (40, "eins zwei")]
    assert scripted().transcribe(recording(*sentences), rate=RATE).text == "one ? two eins zwei"
    assert assert_transcribed(scripted(), sentences, beam_size=3)[-1].language == "de"


def test_a_window_that_misses_nothing_gets_one_pass():
    assert_transcribed(transcriber := scripted(), [(0.5, "one two"), (3, "two stop"), (7, "one")])
    assert len(transcriber.model.heard) == 1


@pytest.mark.parametrize("own_heads", [True, False])
@pytest.mark.parametrize("quiet", [1, 2])
def test_a_speaker_who_is_12_db_quieter_is_transcribed(quiet, own_heads):
    sentences = [(0.2 + 2.5 * i, "one two two stop", 0.25 if i == quiet else 1) for i in range(3)]
    assert_transcribed(scripted(own_heads), sentences)


def test_so_is_one_who_speaks_first():
    assert_transcribed(scripted(), [(0.2, "one two two one two one stop", 0.25), (3.7, "two stop")])


def test_without_timestamps_a_window_is_one_segment():
    found = scripted(False).transcribe(recording((1, "one"), (3, "two")), rate=RATE, timestamps=False)
    assert [(round(x.start), round(x.end), x.text) for x in found.segments] == [(1, 3, "one two")]


@pytest.mark.parametrize("silence", [6, 26])
def test_speech_after_a_silence_has_its_own_language(silence):
    found = assert_transcribed(scripted(), [(0, "one two"), (1 + silence, "eins zwei")])
    assert [segment.language for segment in found] == ["en", "de"]


def test_a_language_is_kept_until_the_model_is_sure_of_another():
    tracker = LanguageTracker()
    guesses = ("ko", 0.3), ("en", 0.9), ("ja", 0.5), ("de", 0.9)
    assert [tracker.choose(*guess) for guess in guesses] == ["ko", "en", "en", "de"]


def test_a_part_that_is_tried_again_starts_from_its_own_chunks_language(monkeypatch):
    chosen = []
    monkeypatch.setattr(
        LanguageTracker,
        "choose",
        lambda self, *guess, usual=LanguageTracker.choose: (
            chosen.append((self._current, guess[0])) or usual(self, *guess)
        ),
    )
    assert_transcribed(scripted(), [(0.2, "one two two one two one stop", 0.25), (3.7, "two stop"), (40, "eins zwei")])
    assert chosen[:3] == [(None, "en"), ("en", "de"), ("en", "en")]


def test_a_last_phrase_without_an_end_time_is_kept():
    ids = [FIRST_TIME, 1, FIRST_TIME + 20, FIRST_TIME + 25, 2, END]
    found = _phrases(Chunk(0, np.zeros(RATE)), ids, [0.0] * len(ids), scripted()._special_tokens)
    assert [(phrase.ids, phrase.end) for phrase in found] == [([1], 6400), ([2], RATE)]


def test_a_sentence_that_takes_no_time_is_left_out():
    with pytest.warns(fastseq.TextWarning, match="no sound goes with it"):
        assert not passes._can_be_spoken(Segment(1, 1.1, "The line of the line.", "en"))
    assert passes._can_be_spoken(Segment(1, 1, "Yes.", "en"))


def test_a_bang_does_not_hide_quiet_speech():
    samples = recording((2, "one two two one", 0.002))
    samples[: RATE // 5] = tone("stop")[: RATE // 5] * 3
    assert len(Chunk(0, samples).sounds_between(2 * RATE, 4 * RATE)) >= 8


def test_cues_without_a_length_do_not_overlap():
    cues = "".join(subtitles.as_srt([Segment(1, 1, "a", "en"), Segment(1, 2, "b", "en")]))
    assert "01,000 --> 00:00:01,001" in cues and "01,001 --> 00:00:02,000" in cues


def test_hard_speech_is_kept_though_the_model_doubts_that_it_is_speech(monkeypatch):
    for name in "NO_SPEECH_THRESHOLD", "LOG_PROB_THRESHOLD", "DOUBTFUL_LOG_PROB":
        monkeypatch.setattr(passes, name, -1 if name == "NO_SPEECH_THRESHOLD" else 1)
    assert_transcribed(scripted(), [(0.5, "one two two one two one stop")])


def test_music_gives_no_text_and_no_language():
    music = [(2 * i, "[music]") for i in range(30)]
    found = scripted().transcribe(recording(*music, (66, "eins zwei")), rate=RATE)
    assert (found.text, found.language) == ("eins zwei", "de")


@pytest.mark.parametrize("own_heads", [True, False])
def test_words_have_their_own_times(own_heads):
    (_, second) = assert_transcribed(scripted(own_heads), [(1, "one"), (40, "two one stop")], words=True)
    assert [word.text for word in second.words] == ["two", "one", "stop"]
    np.testing.assert_allclose([word[:2] for word in second.words], [[40, 40.3], [40.4, 40.7], [40.8, 41.1]], atol=0.08)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_model_gives_ordered_segments_within_the_recording(seed, compiled, monkeypatch):
    monkeypatch.setattr(passes, "MOST_CHARACTERS_A_SECOND", np.inf)  # it babbles faster than anyone speaks
    np.random.seed(seed)
    model = fastseq.Whisper(FIRST_TIME + 301, n_positions=300, max_len=24, init_std=1, **SIZES)
    model.table.params[0][: END + 1] *= 3  # or it would write only timestamps
    samples = np.random.normal(0, 0.1, 14 * RATE) * np.random.choice([0, 0.1, 1], 70).repeat(RATE // 5)
    with fastseq.no_backward():
        found = (
            scripted(seed % 2, model)
            .transcribe(samples, rate=RATE, words=True, translate=seed == 5, beam_size=1 + seed // 3)
            .segments
        )
    times = [time for segment in found for word in segment.words for time in word[:2]]
    assert found and 0 <= min(times) <= max(times) <= 14 and np.diff(times).min() >= -0.02
    assert all(segment.text.split() == [word.text for word in segment.words] for segment in found)


def test_a_segment_that_has_started_is_finished_if_sound_is_left():
    chunk = Chunk(0, recording((0, "one"), (3, "one two stop two")))
    rules = WhisperRules(scripted()._special_tokens, Options("en", False, True), chunk, LanguageTracker())
    for start, may_end in (150, False), (230, True):
        ids = [START, *rules.prompt, FIRST_TIME, 1, FIRST_TIME + 15, FIRST_TIME + start]
        assert np.isfinite(rules(ids, np.zeros(FIRST_TIME + 1501, np.float32))[END]) == may_end


def test_the_best_path_is_the_best_of_all():
    for seed in range(20):
        scores = np.random.default_rng(seed).normal(size=(4, 6))
        paths = [(0, *cuts, 6) for cuts in itertools.combinations_with_replacement(range(7), 3)]
        best = max(paths, key=lambda path: sum(scores[t, path[t] : path[t + 1]].sum() for t in range(4)))
        assert tuple(best_path(scores)) == best


def test_the_attention_weights_are_those_of_a_whole_pass(compiled):
    model = fastseq.from_pretrained(FIXTURES / "pretrained/whisper")
    features = np.random.randn(1, model.n_mels, model.n_frames)
    model.predict(features, [[10, 3, 4]])
    wanted = model.decoder.blocks[-1].cross_attention.weights()[0, 1]
    last = len(model.decoder.blocks) - 1
    (found,) = model._cross_attention_weights(model._encoded(features[0]), [10, 3, 4], [(last, 1)])
    np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_words_are_whole_characters_with_their_punctuation():
    tokenizer = fastseq.Tokenizer.train(["a b"], "bpe", 300)  # so every other character is several bytes
    for text, unspaced, words in (
        (' "Yes," we said.', False, ['"Yes,"', "we", "said."]),
        ("猫だ。", True, ["猫", "だ。"]),
    ):
        ids = tokenizer.encode(text)
        found = split_into_words(tokenizer, ids, unspaced)
        assert [word.text for word in found] == words == [tokenizer.decode(ids[x.tokens]).strip() for x in found]
    segments = [
        Segment(0, 1, text, language) for text, language in [("猫", "ja"), ("だ", "ja"), ("a", "en"), ("b", "en")]
    ]
    assert joined_text(segments, False) == "猫だ a b"


@pytest.mark.parametrize("seed", range(20))
def test_any_logits_give_whispers_form_of_timestamps(seed):
    special = scripted()._special_tokens
    rules = WhisperRules(special, Options("en", False, True), Chunk(0, np.zeros(4 * RATE)), LanguageTracker())
    random = np.random.default_rng(seed)
    ids = [START]
    while ids[-1] != END and len(ids) < 60:
        logits = random.normal(size=FIRST_TIME + 1501).astype(np.float32)
        logits[:END] += 5
        ids.append(int(rules(ids, logits).argmax()))
    form = "".join("t" if token >= FIRST_TIME else "w" if token < END else "." for token in ids[3:])
    times = [token - FIRST_TIME for token in ids if token >= FIRST_TIME]
    assert all(part.startswith("w") for part in form.split("t")[1::2] if part not in ("", "."))
    assert not any("w" in part for part in form.split("t")[::2])
    assert times == sorted(times) and times[0] <= 50 and times[-1] <= 200
    assert all(start < end for start, end in zip(times[::2], times[1::2], strict=False))


@pytest.mark.parametrize("seed", range(20))
def test_the_rules_forbid_what_those_of_transformers_do(seed):
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    config = transformers.GenerationConfig(
        no_timestamps_token_id=UNTIMED, eos_token_id=END, max_initial_timestamp_index=50
    )
    theirs = transformers.WhisperTimeStampLogitsProcessor(config, 3)
    special = scripted()._special_tokens
    special.suppressed = special.suppressed_at_start = []
    ours = WhisperRules(special, Options("en", False, True), Chunk(0, np.zeros(30 * RATE)), LanguageTracker())
    random = np.random.default_rng(seed)
    ids = [START, *ours.prompt]
    while ids[-1] != END and len(ids) < 30:
        logits = random.normal(size=FIRST_TIME + 1501).astype(np.float32)
        logits[:END] += 6
        logits[END + 1 : FIRST_TIME] = -np.inf
        wanted = theirs(torch.tensor([ids]), torch.tensor(logits[None]))[0].numpy()
        assert np.array_equal(ours(ids, logits), wanted)
        ids.append(int(wanted.argmax()))


@pytest.fixture
def transcribe(monkeypatch, tmp_path, capsys):
    """Runs the command on the scripted model, in a folder that has talk.wav."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Transcriber, "load", lambda *_: scripted())
    write(tmp_path / "talk.wav", recording((1, "one two"), (61.5, "stop")), RATE)

    def run(*words):
        return main(["transcribe", str(FIXTURES / "pretrained/whisper"), *words]), *capsys.readouterr()

    return run


def test_public_parsers_read_the_subtitles(transcribe):
    cues = list(srt.parse(transcribe("talk.wav", "--format", "srt")[1]))
    assert [(cue.index, cue.content) for cue in cues] == [(1, "one two"), (2, "stop")]
    assert [cue.start.total_seconds() for cue in cues] == pytest.approx([1, 61.5], abs=0.1)
    assert transcribe("talk.wav", "--out", "talk.VTT", "--words")[:2] == (0, "")
    cues = webvtt.read("talk.VTT")
    assert [(cue.start[:10], cue.text) for cue in cues] == [
        ("00:00:01.0", "one"),
        ("00:00:01.4", "two"),
        ("00:01:01.5", "stop"),
    ]


def test_json_has_the_form_of_its_version(transcribe):
    found = json.loads(
        transcribe("talk.wav", "--format", "json", "--words")[1], parse_float=lambda x: round(float(x), 1)
    )
    assert found == json.loads((FIXTURES / "transcript_v1.json").read_text())


def test_text_stays_text_in_subtitles():
    text = "<b>a</b> & {\\an8} 00:00:01,000 --> 00:00:02,000 \x1b[2J"
    segments = [Segment(3599.9996, 3599.9996, text, "en")]
    (cue,) = srt.parse("".join(subtitles.as_srt(segments)))
    assert cue.start.total_seconds() == 3600 < cue.end.total_seconds()
    assert not any(markup in cue.content for markup in ("<b", "{\\", "-->", "\x1b"))
    assert " ".join(cue.content.replace("\u2060", "").split()) == text.replace("\x1b", "\\x1b")
    (cue,) = webvtt.from_string("".join(subtitles.as_vtt(segments)))
    assert cue.raw_text.startswith("&lt;b&gt;a&lt;/b&gt; &amp;") and "-->" not in cue.raw_text
    assert "".join(subtitles.as_vtt([])) == "WEBVTT\n\n"


def test_each_format_in_a_folder_gives_the_same_words(transcribe, tmp_path):
    (tmp_path / "in").mkdir()
    suffixes = "wav", "mp3", "m4a", "mp4", "webm", "aac"
    for suffix in suffixes:
        write(tmp_path / "in" / f"{suffix}.{suffix}", recording((0.5, "one two stop")), RATE)
    assert transcribe("in", "--out", "out")[0] == 0
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {
        f"{suffix}.txt": "one two stop\n" for suffix in suffixes
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("talk.wav talk.mp3 --format srt", "give a folder as --out"),
        ("talk.wav talk.mp3 --out new", "would both be written"),
        ("talk.wav --out a.srt --format vtt", "a .vtt file"),
        ("talk.wav --out . --format srt", "exists already"),
    ],
)
def test_no_transcript_replaces_another_file(arguments, message, transcribe, tmp_path):
    (tmp_path / "talk.srt").write_text("corrected by hand")
    status, out, err = transcribe(*arguments.split())
    assert status == 1 and not out and message in err
    assert (
        sorted(os.listdir()) == ["talk.srt", "talk.wav"] and (tmp_path / "talk.srt").read_text() == "corrected by hand"
    )


@pytest.mark.parametrize("arguments", ["--format json", "--format srt", "--out out.srt"])
def test_a_file_that_is_cut_short_still_gets_its_text(arguments, transcribe, tmp_path):
    os.truncate("talk.wav", 200_000)
    status, out, err = transcribe("talk.wav", *arguments.split())
    assert status == 1 and "cut short" in err and "one two" in (out or (tmp_path / "out.srt").read_text())
