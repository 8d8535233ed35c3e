"""A site's part in secure aggregation. `docs/masking.md` has the protocol."""
