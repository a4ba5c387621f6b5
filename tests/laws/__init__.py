"""The laws, and what they are tried on. Worker processes import `rows` from here."""
