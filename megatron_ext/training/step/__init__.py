"""The parts of one training step: weights, runners, gradient reduction and CUDA graphs."""
