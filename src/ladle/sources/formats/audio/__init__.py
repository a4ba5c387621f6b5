"""Audio files: their headers, their decoding, and the source that reads them."""
