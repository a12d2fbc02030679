"""Saving activation memory by recomputing in the backward pass."""
