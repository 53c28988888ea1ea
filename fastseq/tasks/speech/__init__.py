"""Speech recognition: transcribing audio to text."""
