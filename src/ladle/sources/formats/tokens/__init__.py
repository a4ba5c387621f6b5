"""Reads files of tokens: flat arrays, and Megatron's pairs of .bin and .idx."""
