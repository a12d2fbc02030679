"""The files in `output_dir`: who may have the folder, the logs, and writing so that a crash loses nothing."""
