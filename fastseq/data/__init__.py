"""Reading text, images and audio, building batches, and computing metrics."""
