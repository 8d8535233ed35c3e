"""What a study predicts: one class for each image, or any number of findings."""
