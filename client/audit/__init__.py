"""A site's audit log, and what it shows."""
