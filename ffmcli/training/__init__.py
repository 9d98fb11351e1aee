"""Training: the request, its rows, validation splits, runs, the epoch loop and recovery."""
