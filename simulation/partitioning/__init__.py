"""Which images each simulated site holds."""
