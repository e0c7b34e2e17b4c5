"""Pretraining samples: spans, masking and encoder-decoder objectives."""
