"""The stored definitions, the workspace file and its migrations."""
