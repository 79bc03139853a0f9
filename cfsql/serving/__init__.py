"""Answers from built models."""
