"""Reading and writing files: those that the product stores, and those that users write."""
