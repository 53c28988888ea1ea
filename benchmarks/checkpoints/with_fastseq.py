"""The cases on fastseq."""

import numpy as np

import fastseq
from benchmarks.checkpoints.cases import BEAM_SIZE, LEARNING_RATE, LORA_RANK, QUESTION, Runner
from benchmarks.checkpoints.job import CheckpointJob
from fastseq.data.chat_images import user_content
from fastseq.weights.moving import mover


def _load(job: CheckpointJob) -> fastseq.PretrainedModel:
    return mover(job.device)(fastseq.from_pretrained(job.case.model, weights=job.case.weights))


def _training(model: fastseq.PretrainedModel, **batch: np.ndarray) -> Runner:
    optimizer = fastseq.AdamW(LEARNING_RATE)

    def step() -> None:
        model.forward(**batch)
        model.backward()
        params, grads = model.trainable()
        fastseq.clip_grads(grads, 1.0)
        optimizer.update(params, grads)

    def result() -> tuple[float, int]:
        return float(model.forward(**batch, train_flg=False)), sum(W.size for W in model.trainable().params)

    return Runner(step, result)


def train(job: CheckpointJob) -> Runner:
    return _training(_load(job), xs=job.inputs.ids, ts=job.inputs.labels)


def lora(job: CheckpointJob) -> Runner:
    model = _load(job)
    fastseq.add_lora(model, rank=LORA_RANK, alpha=2 * LORA_RANK)
    return _training(model, xs=job.inputs.ids, ts=job.inputs.labels, lengths=job.inputs.mask.sum(axis=1))


def classify(job: CheckpointJob) -> Runner:
    """Every library starts the new head from the same weights, so that the losses can be compared."""
    model = fastseq.from_pretrained(job.case.model, n_classes=2)
    W = model.output_layer.params[0]
    W[...] = np.linspace(-0.5, 0.5, W.size).reshape(W.shape[::-1]).T
    return _training(model, ids=job.inputs.ids, ts=job.inputs.labels, mask=job.inputs.mask)


def embed(job: CheckpointJob) -> Runner:
    model = _load(job)
    step = fastseq.no_backward()(lambda: [model.encode(batch.ids, batch.mask) for batch in job.inputs])
    return Runner(step, lambda: step()[-1][job.inputs[-1].mask])


def generate(job: CheckpointJob) -> Runner:
    model = _load(job)
    return Runner(lambda: fastseq.sample(model, [job.inputs], job.case.new_tokens, temperature=0)[0])


def describe(job: CheckpointJob) -> Runner:
    generator = fastseq.TextGenerator.load(job.case.model, weights=job.case.weights)
    generator.speculate = False
    return Runner(lambda: generator.complete([QUESTION], job.case.new_tokens, images=[job.inputs], end_id=None)[0].ids)


def shortfall(job: CheckpointJob, tokens: list[int]) -> float:
    """How far the logits of these tokens are below the best ones, on average. It is 0 for the greedy text."""
    prompt, images = job.inputs, None
    if job.case.work == "describe":
        prompter = fastseq.TextGenerator.load(job.case.model)._prompter()
        prompt, tiles = prompter.chat_prompt([{"role": "user", "content": user_content(QUESTION, [job.inputs])}], {})
        images = np.stack(list(tiles))
    logits = _load(job).predict([prompt + tokens[:-1]], images=images)[0, len(prompt) - 1 :]  # (T, V)
    return float(np.mean(logits.max(axis=1) - logits[np.arange(len(tokens)), tokens]))


def translate(job: CheckpointJob) -> Runner:
    model = _load(job)
    ids, mask, _ = job.inputs
    options = {"lengths": mask.sum(axis=1), "beam_size": BEAM_SIZE}

    def step() -> list[int]:
        found = fastseq.beam_search(model, ids, 0, 1, job.case.new_tokens, **options)
        return [token for (best,) in found for token in best.ids]

    return Runner(step)


def translate_lines(job: CheckpointJob) -> Runner:
    translator = fastseq.Translator.load(job.case.model)
    return Runner(lambda: " ".join(translator.translate(job.inputs, 5)).split())


def summarise(job: CheckpointJob) -> Runner:
    translator = fastseq.Translator.load(job.case.model, weights=job.case.weights)
    return Runner(lambda: translator.translate([job.inputs])[0].split())


def zero_shot(job: CheckpointJob) -> Runner:
    classifier = fastseq.ZeroShotClassifier.load(job.case.model, labels=job.inputs.labels, weights=job.case.weights)
    return Runner(lambda: classifier.probabilities(job.inputs.texts))


def label_images(job: CheckpointJob) -> Runner:
    model = _load(job)
    return Runner(fastseq.no_backward()(lambda: model.predict(job.inputs)))


def detect(job: CheckpointJob) -> Runner:
    model = _load(job)
    return Runner(fastseq.no_backward()(lambda: np.concatenate(model.predict(job.inputs), axis=2)))


def transcribe(job: CheckpointJob) -> Runner:
    transcriber = fastseq.Transcriber.load(job.case.model, weights=job.case.weights)
    return Runner(lambda: transcriber.transcribe(job.inputs.samples, "en", rate=16_000, timestamps=False).text.split())
