"""Public data sets, by name and with their own layouts."""
