"""Observing a run: its metrics and their destinations, its health, and its performance."""
