"""The public names that a program of layers alone never needs. `fastseq` imports them at the first use of one."""

from fastseq import datasets as datasets
from fastseq.decoding.beam import beam_search as beam_search
from fastseq.decoding.sampling import sample as sample
from fastseq.decoding.sampling import sample_stream as sample_stream
from fastseq.decoding.search import Hypothesis as Hypothesis
from fastseq.decoding.search import greedy_search as greedy_search
from fastseq.language.generator import TextGenerator as TextGenerator
from fastseq.language.train import train_lm as train_lm
from fastseq.plots import plot_attention as plot_attention
from fastseq.plots import plot_learning_curves as plot_learning_curves
from fastseq.text.batches import Batch as Batch
from fastseq.text.batches import TokenBatches as TokenBatches
from fastseq.text.lines import read_lines as read_lines
from fastseq.text.lines import read_parallel as read_parallel
from fastseq.text.masking import mask_tokens as mask_tokens
from fastseq.text.metrics import bleu as bleu
from fastseq.text.metrics import chrf as chrf
from fastseq.text.running_text import TextBatches as TextBatches
from fastseq.text.tokenizer import Tokenizer as Tokenizer
from fastseq.training.loop import fit as fit
from fastseq.training.plan import TrainingPlan as TrainingPlan
from fastseq.translation.train import train_translation as train_translation
from fastseq.translation.translator import Translator as Translator
