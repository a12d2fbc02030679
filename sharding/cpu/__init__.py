"""Fast paths for training on a CPU. They change a result only by rounding."""
