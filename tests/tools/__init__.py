"""Long random runs, for use by hand. The suite makes a short run of each."""
