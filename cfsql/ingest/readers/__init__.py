"""Readers, which each turn one kind of input into a `SourceTable`."""
