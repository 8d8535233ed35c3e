"""What each method is. Its code is named by path, so that a coordinator never imports torch."""
