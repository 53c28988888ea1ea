"""From parallel text to a model folder, and from that to translations."""
