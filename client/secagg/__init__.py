"""A site's part in secure aggregation. `docs/guides/secure-aggregation.md` has the protocol."""
