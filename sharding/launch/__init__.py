"""The processes of a run: what their launcher asks for, how they talk, and how they fail."""
