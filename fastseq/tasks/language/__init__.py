"""Language models on raw text: training them, saving and loading them, and generating text."""
