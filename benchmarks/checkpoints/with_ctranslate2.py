"""The cases on CTranslate2."""

import sys
from pathlib import Path
from types import ModuleType

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.checkpoints.cases import BEAM_SIZE, CONVERTED, TRANSLATOR, Runner
from benchmarks.checkpoints.job import CheckpointJob


def _folder(job: CheckpointJob) -> Path:
    return CONVERTED / "ctranslate2" / Path(job.case.model).name


def convert(job: CheckpointJob) -> None:
    if (_folder(job) / "model.bin").exists():
        return
    _folder(job).mkdir(parents=True, exist_ok=True)
    if job.case.model == TRANSLATOR:
        import fastseq
        from benchmarks.checkpoints import ctranslate2_transformer

        ctranslate2_transformer.convert(fastseq.Translator.load(TRANSLATOR), str(_folder(job)))
    else:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(job.case.model).convert(str(_folder(job)), force=True)


def _ctranslate2() -> ModuleType:
    sys.modules.update(torch=None, transformers=None)  # its converters would import them, which would count as memory
    import ctranslate2

    return ctranslate2


def _load(job: CheckpointJob, kind: type) -> object:
    return kind(str(_folder(job)), compute_type=job.case.weights, intra_threads=job.threads)


def _tokenizer(job: CheckpointJob) -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(job.case.model, "tokenizer.json"))


def embed(job: CheckpointJob) -> Runner:
    encoder = _load(job, _ctranslate2().Encoder)
    batches = [batch.sequences() for batch in job.inputs]

    def step() -> list[object]:
        return [encoder.forward_batch(batch).last_hidden_state for batch in batches]

    return Runner(step, lambda: np.array(step()[-1])[job.inputs[-1].mask])


def generate(job: CheckpointJob) -> Runner:
    generator = _load(job, _ctranslate2().Generator)
    prompt = list(map(_tokenizer(job).id_to_token, job.inputs))
    options = {"max_length": job.case.new_tokens, "end_token": [], "include_prompt_in_result": False}
    return Runner(lambda: generator.generate_batch([prompt], **options)[0].sequences_ids[0])


def translate(job: CheckpointJob) -> Runner:
    translator = _load(job, _ctranslate2().Translator)
    tokenizer = _tokenizer(job)
    sources = [list(map(tokenizer.id_to_token, ids)) for ids in job.inputs.sequences()]
    options = {"beam_size": BEAM_SIZE, "max_decoding_length": job.case.new_tokens, "return_end_token": True}

    def step() -> list[int]:
        found = translator.translate_batch(sources, **options)
        return [tokenizer.token_to_id(token) for result in found for token in result.hypotheses[0]]

    return Runner(step)


def translate_lines(job: CheckpointJob) -> Runner:
    """Its tokens are the ids in digits."""
    translator = _load(job, _ctranslate2().Translator)
    tokenizer = Tokenizer.from_file(f"{job.case.model}/tokenizer.json")
    end_id = tokenizer.token_to_id("</s>")
    batch_size = int(job.library.rpartition("-")[2])

    def step() -> list[str]:
        encoded = tokenizer.encode_batch_fast(job.inputs, add_special_tokens=False)
        sources = [list(map(str, [*line.ids, end_id])) for line in encoded]
        found = translator.translate_batch(sources, beam_size=5, max_batch_size=batch_size)
        return " ".join(tokenizer.decode(list(map(int, result.hypotheses[0]))) for result in found).split()

    return Runner(step)


def transcribe(job: CheckpointJob) -> Runner:
    model = _load(job, _ctranslate2().models.Whisper)
    tokenizer = _tokenizer(job)
    features = _ctranslate2().StorageView.from_array(job.inputs.features)
    prompts = [["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]] * len(job.inputs.features)

    def step() -> list[str]:
        found = model.generate(features, prompts, beam_size=1)
        return [word for result in found for word in tokenizer.decode(result.sequences_ids[0]).split()]

    return Runner(step)
