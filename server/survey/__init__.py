"""The survey of what the sites hold: asking for it, and comparing the answers."""
