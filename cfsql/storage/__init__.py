"""The DuckDB file: opening and locking it, lending connections, and its metadata and model registry."""
