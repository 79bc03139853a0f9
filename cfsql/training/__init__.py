"""Filling a model's tables: the stages, their limits, and the engines that run on this machine."""
