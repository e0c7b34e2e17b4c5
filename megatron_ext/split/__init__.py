"""Split fine-tuning of a classifier: first blocks on an edge device, last blocks on a server."""
