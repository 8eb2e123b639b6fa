"""Loading a model, adapting it, and getting log-probabilities and answers out of it."""
