"""What the adapters of the frameworks share: code that stands between a loader and a trainer."""
