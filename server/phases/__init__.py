"""The steps of a study. Each does what the run folder shows to be left of it."""
