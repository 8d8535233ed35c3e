"""CAPT at the coordinator."""
