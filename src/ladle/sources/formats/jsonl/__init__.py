"""The reader of JSON Lines: files that hold one JSON object in each line."""
