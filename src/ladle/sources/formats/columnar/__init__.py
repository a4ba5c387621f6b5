"""Code shared by the Parquet and Arrow readers, which both decode into Arrow arrays."""
