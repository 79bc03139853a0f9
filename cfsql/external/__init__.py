"""Access to other databases through SQLAlchemy URLs."""
