"""Contrastive fine-tuning of a text embedder: `finetune-embedder`."""
