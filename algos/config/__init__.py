"""A run's settings, gathered from flags, YAML and the launcher. Each component declares its own in `options.py`."""
