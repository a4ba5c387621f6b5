"""The rows for language models: text, tokens and fill."""
