"""Each task through the trainer of TRL, transformers or sentence-transformers.

The setting "amp16" is autocast to bfloat16, and "pure16" keeps the base's weights in bfloat16 instead. That is only
for LoRA: weights that train in bfloat16 lose their small updates to rounding, and so learn something else.
"""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset

from benchmarks.tasks.cases import BETA2, CASES, LR, RANK, TAGS, Row, TaskJob, Trained


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *arguments: object, **options: object) -> None:
        self.ends.append(time.perf_counter())


def _trl(job: TaskJob, options: Row, dtype: torch.dtype) -> Any:
    import peft
    import safetensors.torch
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(job.start)
    base = json.loads((job.start / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    shared = {"processing_class": tokenizer, "peft_config": lora}
    if job.task == "preference":
        trainer = trl.DPOTrainer(
            model, args=trl.DPOConfig(**options), train_dataset=Dataset.from_list(job.rows), **shared
        )
    else:  # as texts, since from messages TRL would also train on the line break after the end of the turn
        rows = []
        for question, answer in (row["conversations"] for row in job.rows):
            messages = [{"role": "user", "content": question["value"]}]
            prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            rows.append({"prompt": prompt, "completion": answer["value"]})
        trainer = trl.SFTTrainer(model, args=trl.SFTConfig(**options), train_dataset=Dataset.from_list(rows), **shared)
    peft.set_peft_model_state_dict(trainer.model, safetensors.torch.load_file(job.start / "adapter_model.safetensors"))
    return trainer


def tagged(tokenizer: Any, row: Row, tags: list[str]) -> Row:
    encoded = tokenizer(row["tokens"], is_split_into_words=True)
    words = encoded.word_ids()
    pairs = zip(words, [None, *words], strict=False)
    labels = [-100 if word in (None, before) else tags.index(row["ner_tags"][word]) for word, before in pairs]
    return dict(encoded) | {"labels": labels}


def _transformers(job: TaskJob, options: Row, dtype: torch.dtype) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.start)
    if job.task == "tagging":
        model = transformers.AutoModelForTokenClassification.from_pretrained(job.start, dtype=dtype)
        rows = [tagged(tokenizer, row, TAGS) for row in job.rows]
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
    else:
        problem = CASES[job.task].problem_type
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            job.start, dtype=dtype, problem_type=problem
        )
        labels = np.array([row["label"] for row in job.rows], float if problem else int).tolist()
        encoded = (tokenizer(row["text"], row.get("text_pair")) for row in job.rows)
        rows = [dict(some) | {"labels": label} for some, label in zip(encoded, labels, strict=True)]
        collator = transformers.DataCollatorWithPadding(tokenizer)
    return transformers.Trainer(model, transformers.TrainingArguments(**options), collator, Dataset.from_list(rows))


def _in_order(dataset: Dataset, batch_size: int, **others: object) -> Any:
    return torch.utils.data.BatchSampler(torch.utils.data.SequentialSampler(dataset), batch_size, False)


def _sentence_transformers(job: TaskJob, options: Row, dtype: torch.dtype) -> Any:
    import sentence_transformers as st
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    options = options | {"batch_sampler": _in_order}
    data = Dataset.from_list(job.rows)
    if job.task == "reranking":
        model = st.CrossEncoder(str(job.start), model_kwargs={"dtype": dtype})
        arguments = st.CrossEncoderTrainingArguments(**options)
        return st.CrossEncoderTrainer(model, arguments, data, loss=BinaryCrossEntropyLoss(model))
    model = st.SentenceTransformer(str(job.start), model_kwargs={"dtype": dtype})
    arguments = st.SentenceTransformerTrainingArguments(**options)
    return st.SentenceTransformerTrainer(model, arguments, data, loss=MultipleNegativesRankingLoss(model))


def train(job: TaskJob, steps: int, out: Path) -> Trained:
    torch.set_num_threads(job.threads)
    options = {"output_dir": str(out), "max_steps": steps, "per_device_train_batch_size": job.batch_size}
    options |= {"learning_rate": LR, "adam_beta2": BETA2, "lr_scheduler_type": "constant", "optim": "adamw_torch_fused"}
    options |= {"use_cpu": True, "bf16": job.library.endswith("amp16"), "gradient_checkpointing": False}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    options["train_sampling_strategy"] = "sequential"
    build = {"trl": _trl, "transformers": _transformers, "sentence-transformers": _sentence_transformers}
    trainer = build[CASES[job.task].peer](
        job, options, torch.bfloat16 if job.library.endswith("pure16") else torch.float32
    )
    clock = Clock()
    trainer.add_callback(clock)
    trainer.train()
    return Trained([record["loss"] for record in trainer.state.log_history if "loss" in record], clock.ends)


@torch.no_grad()
def outputs(job: TaskJob, folder: Path, row: Row) -> np.ndarray:
    import peft
    import sentence_transformers as st

    if job.task == "embedding":
        return st.SentenceTransformer(str(folder)).encode([row["anchor"]])
    if job.task in ("reranking", "regression"):
        return st.CrossEncoder(str(folder)).predict([(row["text"], row["text_pair"])])[None]
    if job.task == "tagging":
        spans = transformers.pipeline("ner", str(folder), aggregation_strategy="first")(" ".join(row["tokens"]))
        return np.array([(span["start"], span["end"], span["score"]) for span in spans])
    if CASES[job.task].head:
        classify = transformers.pipeline("text-classification", str(folder), top_k=None)
        (found,) = classify([{key: text for key, text in row.items() if key != "label"}])
        return np.array([[x["score"] for x in sorted(found, key=lambda x: classify.model.config.label2id[x["label"]])]])
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.arange(5, 25)[None]).logits.softmax(-1).numpy()
