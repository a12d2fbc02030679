"""The GPU path's tests, speed and profile in one command. docs/gpu-check.md has the method."""
