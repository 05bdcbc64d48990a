"""Federated queries over SQLite, PostgreSQL, MySQL and Spark."""
