"""`workers="auto"`: times the first samples inline, and then starts the workers that suit them."""
