"""Everything that a coordinator can ask of a site, and what each answer discloses."""
