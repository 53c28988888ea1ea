"""`fastseq serve`: a model behind OpenAI's HTTP API. Only this package needs the extra `serve` to be imported."""
