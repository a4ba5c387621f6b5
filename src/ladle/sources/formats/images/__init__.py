"""The image readers, and the decoding and cropping that all formats use for images."""
