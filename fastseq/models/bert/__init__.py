"""The encoder-only Transformer (Devlin et al., 2019), and its relatives RoBERTa, XLM-RoBERTa and DistilBERT."""
