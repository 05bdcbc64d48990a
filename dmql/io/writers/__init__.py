"""One writer for each output file format."""
