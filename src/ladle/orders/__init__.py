"""Position to id: pure arithmetic on the arrays handed in."""
