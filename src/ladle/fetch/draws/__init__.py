"""The extra samples that are drawn for each row."""
