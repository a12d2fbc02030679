"""Weights on their way out: sharded checkpoints, Hugging Face folders, and the stream to a Rollout."""
