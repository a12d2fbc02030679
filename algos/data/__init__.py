"""From a file, a folder or the Hub to tokenized rows, checked before any weights are loaded."""
