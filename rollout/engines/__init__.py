"""The built-in Rollouts, and the registry that `--rollout` looks in."""
