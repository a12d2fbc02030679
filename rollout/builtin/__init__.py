"""The built-in `torch` Rollout."""
