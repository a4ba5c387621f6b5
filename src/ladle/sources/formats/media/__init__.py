"""File lists and labels for the image and audio readers, in which each sample is one file."""
