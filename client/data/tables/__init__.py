"""Label tables, from CSV, TSV and xlsx files."""
