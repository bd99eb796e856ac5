"""Edits of the residual stream and of the logits, and how they get into a model."""
