"""Forward passes: sequences in, log-probabilities and values out."""
