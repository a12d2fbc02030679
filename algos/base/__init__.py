"""What an author of an algorithm or a callback subclasses, and is handed."""
