"""Web pages for a hospital and for a lead. They call the public API, and keep no records."""
