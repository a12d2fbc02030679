"""Saving activation memory: by recomputing in the backward pass, by tiling the MLP, and by offloading to the host."""
