"""Checkpoints: what they hold, writing them, and resuming from them."""
