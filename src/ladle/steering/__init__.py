"""Changes a running loader: by what is measured in training, or at the user's request."""
