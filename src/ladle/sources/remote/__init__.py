"""Reads remote files through fsspec, and handles connections, errors, secrets and versions."""
