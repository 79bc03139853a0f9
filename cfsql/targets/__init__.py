"""Destinations of a refresh: snapshots, file and table exports, and PostgreSQL deployments."""
