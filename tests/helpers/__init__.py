"""Data generators, assertions and servers that several test modules share."""
