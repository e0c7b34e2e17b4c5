"""Config dataclasses and their command-line flags. This package does not import torch."""
