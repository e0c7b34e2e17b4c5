"""Torch-free utilities: errors, logging, atomic writes, seeds, progress and job launchers."""
