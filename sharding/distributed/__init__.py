"""The processes of a run: what their launcher asks for, how they communicate, and how they fail."""
