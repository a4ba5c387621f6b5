"""What the readers of Parquet and Arrow files share, since both decode into Arrow's arrays."""
