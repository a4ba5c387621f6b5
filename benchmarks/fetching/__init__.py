"""The rows `share` and `remote`: what one rank of many fetches from a server, and how fast."""
