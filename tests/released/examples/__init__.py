"""The examples of 81589a8, byte for byte. They stand for code that users have written, so never edit them."""
