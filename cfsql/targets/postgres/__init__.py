"""Models deployed to PostgreSQL, as functions that score a live history table."""
