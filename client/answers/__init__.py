"""What a site computes for each query. The gate admits the query first, and checks the answer."""
