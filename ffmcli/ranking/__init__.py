"""Training on implicit feedback, and top-k item recommendation."""
