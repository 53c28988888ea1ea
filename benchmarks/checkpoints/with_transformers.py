"""The cases on `transformers`, with PEFT for LoRA. In bfloat16, weights that train stay in float32 under autocast."""

from collections.abc import Callable

import torch
import transformers
from torch.nn.functional import cross_entropy

from benchmarks.checkpoints.cases import BEAM_SIZE, CONVERTED, DETR, LEARNING_RATE, LORA_RANK, QUESTION, Runner
from benchmarks.checkpoints.job import CheckpointJob

EXPORTED_DETR = CONVERTED / "detr"
PAIRS_AT_ONCE = 32


def convert(job: CheckpointJob) -> None:
    """The published DETR needs timm, but fastseq's export of it does not."""
    if job.case.model == DETR and not EXPORTED_DETR.exists():
        import fastseq

        fastseq.from_pretrained(DETR).save_pretrained(EXPORTED_DETR)


def _load(job: CheckpointJob, head: str) -> transformers.PreTrainedModel:
    torch.set_num_threads(job.threads)
    is_narrow = job.has("bf16") and job.case.work not in ("train", "classify")
    name = EXPORTED_DETR if job.case.model == DETR else job.case.model
    dtype = torch.bfloat16 if is_narrow else torch.float32
    return getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=dtype).to(job.device)


def _training(job: CheckpointJob, model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Runner:
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, LEARNING_RATE, fused=True)
    loss = torch.autocast("cpu", enabled=job.has("bf16"))(loss)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    @torch.no_grad()
    def result() -> tuple[float, int]:
        model.eval()
        value = loss().item()
        model.train()
        return value, sum(param.numel() for param in params)

    model.train()
    return Runner(step, result)


def _next_token_loss(job: CheckpointJob, model: transformers.PreTrainedModel) -> Callable[[], torch.Tensor]:
    """Padding on the right needs no mask, and only tokens with a label reach the output layer."""
    ids, _, labels = (torch.tensor(x, device=job.device) for x in job.inputs)

    def loss() -> torch.Tensor:
        hidden_states = model.base_model(ids, use_cache=False).last_hidden_state
        return cross_entropy(model.lm_head(hidden_states[labels >= 0]), labels[labels >= 0])

    return loss


def train(job: CheckpointJob) -> Runner:
    model = _load(job, "ForCausalLM")
    return _training(job, model, _next_token_loss(job, model))


def lora(job: CheckpointJob) -> Runner:
    import peft

    model = _load(job, "ForCausalLM")
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    return _training(job, peft.get_peft_model(model, config), _next_token_loss(job, model))


def classify(job: CheckpointJob) -> Runner:
    model = _load(job, "ForSequenceClassification")
    weight = model.classifier.weight.data
    weight.copy_(torch.linspace(-0.5, 0.5, weight.numel()).reshape(weight.shape))
    ids, mask, labels = map(torch.tensor, job.inputs)
    return _training(job, model, lambda: model(ids, attention_mask=mask, labels=labels).loss)


def embed(job: CheckpointJob) -> Runner:
    model = _load(job, "")
    batches = [(torch.tensor(batch.ids), torch.tensor(batch.mask)) for batch in job.inputs]
    step = torch.inference_mode()(lambda: [model(ids, attention_mask=mask).last_hidden_state for ids, mask in batches])
    return Runner(step, lambda: step()[-1].float().numpy()[job.inputs[-1].mask])


def generate(job: CheckpointJob) -> Runner:
    model = _load(job, "ForCausalLM")
    prompt = torch.tensor([job.inputs], device=job.device)
    options = {"max_new_tokens": job.case.new_tokens, "do_sample": False, "eos_token_id": None}
    return Runner(torch.inference_mode()(lambda: model.generate(prompt, **options)[0, len(job.inputs) :].tolist()))


def describe(job: CheckpointJob) -> Runner:
    model = _load(job, "ForImageTextToText")
    processor = transformers.AutoProcessor.from_pretrained(job.case.model)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    options = {"max_new_tokens": job.case.new_tokens, "do_sample": False, "eos_token_id": None}

    @torch.inference_mode()
    def step() -> list[int]:
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[job.inputs], return_tensors="pt")
        return model.generate(**inputs, **options)[0, inputs.input_ids.shape[1] :].tolist()

    return Runner(step)


def translate(job: CheckpointJob) -> Runner:
    model = _load(job, "ForSeq2SeqLM")
    ids = torch.tensor(job.inputs.ids)
    mask = torch.tensor(job.inputs.mask)

    @torch.inference_mode()
    def step() -> list[int]:
        found = model.generate(ids, attention_mask=mask, num_beams=BEAM_SIZE, max_new_tokens=job.case.new_tokens)
        is_end = found[:, 1:] == model.config.eos_token_id
        return found[:, 1:][is_end.cumsum(dim=1) - is_end.int() == 0].tolist()  # up to the first EOS

    return Runner(step)


def summarise(job: CheckpointJob) -> Runner:
    model = _load(job, "ForSeq2SeqLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.case.model)

    @torch.inference_mode()
    def step() -> list[str]:
        (ids,) = model.generate(**tokenizer(job.inputs, return_tensors="pt"))
        return tokenizer.decode(ids, skip_special_tokens=True).split()

    return Runner(step)


def zero_shot(job: CheckpointJob) -> Runner:
    """It computes what the pipeline does, but in batches of similar length, which is faster."""
    model = _load(job, "ForSequenceClassification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.case.model)
    texts, labels = job.inputs
    order = torch.tensor(list(map(len, tokenizer(texts).input_ids))).argsort()

    @torch.inference_mode()
    def step() -> object:
        logits = torch.empty(len(texts), len(labels))
        for some in order.split(PAIRS_AT_ONCE // len(labels)):
            pairs = [[texts[i], f"This example is {label}."] for i in some for label in labels]
            found = model(**tokenizer(pairs, padding=True, return_tensors="pt"), use_cache=False).logits
            logits[some] = found[:, model.config.label2id["entailment"]].float().reshape(len(some), -1)
        return logits.softmax(dim=1).numpy()

    return Runner(step)


def label_images(job: CheckpointJob) -> Runner:
    model = _load(job, "ForImageClassification")
    pixels = torch.tensor(job.inputs, dtype=model.dtype)
    return Runner(torch.inference_mode()(lambda: model(pixels).logits.float().numpy()))


def detect(job: CheckpointJob) -> Runner:
    layout = torch.channels_last if job.has("channels_last") else torch.contiguous_format
    model = _load(job, "ForObjectDetection").to(memory_format=layout)
    pixels = torch.tensor(job.inputs, dtype=model.dtype).contiguous(memory_format=layout)
    return Runner(torch.inference_mode()(lambda: torch.cat(model(pixels)[:2], dim=2).float().numpy()))  # logits, boxes


def transcribe(job: CheckpointJob) -> Runner:
    model = _load(job, "ForSpeechSeq2Seq")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.case.model)
    features = torch.tensor(job.inputs.features, dtype=model.dtype)

    @torch.inference_mode()
    def step() -> list[str]:
        return " ".join(tokenizer.batch_decode(model.generate(features, language="en"), True)).split()

    return Runner(step)
