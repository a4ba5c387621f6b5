"""`RandomCrop` and `Normalize`, and the quick way in which a pipeline runs them."""
