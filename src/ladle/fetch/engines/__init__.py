"""Decides what is read when. Every engine delivers the same batches."""
