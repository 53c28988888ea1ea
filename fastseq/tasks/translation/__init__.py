"""Machine translation: training a model on parallel text, and translating with it."""
