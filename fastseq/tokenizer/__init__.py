"""Everything between text and token ids, chat templates included."""
