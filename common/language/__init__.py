"""The names of classes, and the words that a text tower gets for them."""
