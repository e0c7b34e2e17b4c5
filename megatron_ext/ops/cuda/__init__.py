"""Triton kernels for the operations that profiling showed to be slow in torch.

This package is imported only on a GPU. Triton launches on the current device rather than on that of
its arguments, so callers must set the current device.
"""
