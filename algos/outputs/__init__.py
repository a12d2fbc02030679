"""What a run writes: `output_dir` with its logs and checkpoints, and the terminal."""
