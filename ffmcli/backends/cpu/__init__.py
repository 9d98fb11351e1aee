"""Training on the threads of this machine."""
