"""The public names for checkpoints and adapters. `fastseq` imports them at the first use of one."""

from fastseq.weights.adapters import load_adapter as load_adapter
from fastseq.weights.adapters import save_adapter as save_adapter
from fastseq.weights.checkpoint import Checkpoint as Checkpoint
from fastseq.weights.lora import add_lora as add_lora
from fastseq.weights.lora import merge_lora as merge_lora
from fastseq.weights.pretrained_model import PretrainedModel as PretrainedModel
