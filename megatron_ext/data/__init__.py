"""The data pipeline: record files, indexed datasets, samples and packed micro-batches."""
