"""Evaluation and tuning on held-out rows. Everything is built in temporary tables."""
