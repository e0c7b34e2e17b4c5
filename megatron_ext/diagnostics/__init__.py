"""Dry runs and layout verification."""
