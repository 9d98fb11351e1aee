"""Types and kernel helpers that all model types use."""
