"""One compiler for each engine that runs SQLAlchemy expressions."""
