"""The built-in model families: one module for each `model_type`."""
