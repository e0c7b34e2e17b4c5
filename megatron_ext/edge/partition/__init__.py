"""Device profiling, and the assignment of a model's layers to devices."""
