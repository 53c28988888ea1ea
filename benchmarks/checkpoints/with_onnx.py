"""MiniLM on ONNX Runtime and OpenVINO, from its published ONNX files."""

from functools import partial

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.checkpoints.cases import Runner
from benchmarks.checkpoints.job import CheckpointJob

FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}


def convert(job: CheckpointJob) -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", FILES[job.case.weights])


def embed(job: CheckpointJob) -> Runner:
    if job.has("openvino"):
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "bf16" if job.has("bf16") else "f32"}
        run = openvino.Core().compile_model(convert(job), "CPU", settings | {"INFERENCE_NUM_THREADS": job.threads})
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = job.threads
        run = partial(onnxruntime.InferenceSession(convert(job), options).run, None)
    feeds = [
        {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        for ids, mask, _ in job.inputs
    ]
    return Runner(lambda: [run(feed) for feed in feeds], lambda: run(feeds[-1])[0][job.inputs[-1].mask])
