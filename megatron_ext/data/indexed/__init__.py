"""Indexed datasets in Megatron's format: preprocessing, reading and splitting."""
