"""Per-token log-probs, by one path for policy and reference in every algorithm."""
