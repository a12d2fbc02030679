"""The reward functions that `--reward_funcs` knows by name."""
