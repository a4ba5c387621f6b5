"""Draws: extra random samples for each row of a batch, such as negatives for a contrastive loss."""
