"""Readers that convert texts and images to micro-batches."""
