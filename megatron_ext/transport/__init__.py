"""Communication between machines: rendezvous, message channels and tensor quantization."""
