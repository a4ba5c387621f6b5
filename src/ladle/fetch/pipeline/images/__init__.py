"""`RandomCrop` and `Normalize`, and the pipeline's fast paths for them."""
