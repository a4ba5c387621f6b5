"""Gets the tokens of documents, and keeps them in token files."""
