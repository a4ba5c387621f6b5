"""Folders of images, and the decoding of an image for any format."""
