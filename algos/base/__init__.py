"""What an algorithm is built on."""
