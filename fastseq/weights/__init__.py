"""Changes to the weights of a whole model: LoRA, quantisation, packing, and moves between devices."""
