"""Several methods over several seeds, on identical splits."""
