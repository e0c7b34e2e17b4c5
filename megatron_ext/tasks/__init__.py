"""Task definitions: the samples, model, batches and losses of each training command."""
