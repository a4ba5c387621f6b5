"""File systems behind fsspec: their connections, errors, secrets and file versions."""
