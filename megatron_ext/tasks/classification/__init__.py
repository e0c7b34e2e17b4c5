"""The labels, data files, metrics and prediction rows of sequence classifiers."""
