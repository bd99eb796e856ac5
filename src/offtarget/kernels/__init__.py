"""The two computations that run on every token: the removal and the log-probabilities."""
