"""Finds and decodes image files."""
