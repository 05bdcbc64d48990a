"""Arrays, SQL templates, result tables and threads, which every layer uses."""
