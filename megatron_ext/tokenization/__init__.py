"""Loading, training and applying tokenizers."""
