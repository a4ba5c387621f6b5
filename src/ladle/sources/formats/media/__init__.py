"""What the readers of images and of audio share: one file for each sample, and its label."""
