"""Settings: their declaration, the command line and config.yaml."""
