"""A user's own Transformer block, written out on documented names. benchmarks/test_variants.py times it too."""

import fastseq


class Block(fastseq.Layer):
    uses_cache = True
    replayable = True

    def __init__(self, like):
        """It takes over the children of a built-in pre-norm block, under other names."""
        self.first_norm = like.norms[0]
        self.mixer = like.attention
        self.second_norm = like.norms[1]
        self.mlp = like.feed_forward

    def forward(self, x, *, seq):
        h = fastseq.add(x, self.mixer.forward(self.first_norm.forward(x), seq=seq))
        return fastseq.add(h, self.mlp.forward(self.second_norm.forward(h)))

    def backward(self, dout):
        dh = fastseq.add(dout, self.second_norm.backward(self.mlp.backward(dout)))
        return fastseq.add(dh, self.first_norm.backward(self.mixer.backward(dh)))


class NamedNorm(fastseq.RMSNorm):
    """A subclass that keeps its parent's forward."""


def with_own_blocks(llama):
    body = fastseq.Stack([Block(block) for block in llama.stack.blocks], llama.stack.final_norm)
    return fastseq.LanguageModel(llama.table, body, llama.output_layer)


def with_swapped_blocks(llama):
    llama.replace("stack.blocks.*", Block)
    return llama


def with_subclassed_norms(llama):
    llama.replace("*norm*", lambda old: NamedNorm(old.params[0], old.eps))
    return llama
