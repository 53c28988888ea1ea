"""Fine-tuning a pretrained model. Each task is a small job on the driver in `job.py`."""
