"""From a row's columns to token ids: prompt columns, chat messages, chat templates and the tokenizer."""
