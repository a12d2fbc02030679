"""The host time and memory that one rank of many needs for a large step. docs/scale.md has the method."""
