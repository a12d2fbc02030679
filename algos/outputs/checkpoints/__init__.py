"""Checkpoints: their format, writing and pruning them, and resuming from one."""
