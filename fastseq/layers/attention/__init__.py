"""The attention layers, RoPE, score biases and the KV cache."""
