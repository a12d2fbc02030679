"""`--rollout torch`: sampling with the policy's own weights, in the training process."""
