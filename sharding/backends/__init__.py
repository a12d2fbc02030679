"""The built-in Sharders."""
