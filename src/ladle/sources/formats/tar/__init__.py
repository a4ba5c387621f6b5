"""The reader of WebDataset shards, which are tar files."""
