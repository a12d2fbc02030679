"""Where a reward is computed: in the training process, in a worker process, or by a model."""
