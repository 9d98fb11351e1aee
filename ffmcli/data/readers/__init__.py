"""Sources that read rows from sparse text and from arrays."""
