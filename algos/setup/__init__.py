"""From a command line or a call of `train` to a running Trainer."""
