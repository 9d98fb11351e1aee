"""Batch and single-row prediction, score decomposition and drift detection."""
