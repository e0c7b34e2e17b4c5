"""Readers and writers of each on-disk model format."""
