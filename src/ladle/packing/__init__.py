"""Packs documents into rows of one length, for language models."""
