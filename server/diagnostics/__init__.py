"""What a method adds to the gauges and to the report."""
