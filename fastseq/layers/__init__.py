"""Layers check their arguments, call the backend's ops, and save what backward needs.

In shapes, N is the batch size, T the steps, S the source steps, D the input width, H the hidden width, F a feed-forward
layer's inner width and V the vocabulary size. R counts packed tokens: the real tokens of a batch, laid end to end.
"""
