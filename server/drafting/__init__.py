"""Has a language model write a codebook."""
