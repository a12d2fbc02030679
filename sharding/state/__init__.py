"""A run's tensors in a checkpoint, in one format for every layout."""
