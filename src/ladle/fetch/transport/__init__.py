"""Carries objects between processes: sockets, shared memory and pickling."""
