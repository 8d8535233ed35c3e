"""Adds up what the sites send. Strategies never do that by themselves."""
