"""Readers and writers of model files and result files."""
