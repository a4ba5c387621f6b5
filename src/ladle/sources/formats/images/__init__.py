"""Sources of image files, and the decoding and cropping of an image for any format."""
