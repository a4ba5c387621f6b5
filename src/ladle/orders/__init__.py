"""Orders, which map the positions of a pass to sample ids. Nothing here reads a sample."""
