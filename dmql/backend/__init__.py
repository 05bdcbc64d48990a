"""The DuckDB session and registered data frames."""
