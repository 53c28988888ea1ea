"""The layers. Each one checks its arguments, calls the backend's ops, and saves what `backward` needs.

In shapes, N is the batch size, T the number of time steps, S the number of source steps, D the input width, H the
hidden width, F the feed-forward width and V the vocabulary size. R is the number of packed tokens, which are the real
tokens of a batch, laid end to end.
"""
