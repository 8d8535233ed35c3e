"""What sites report in a form that adds up, and the scores that follow from the sums."""
