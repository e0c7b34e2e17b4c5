"""Readers for users' record files."""
