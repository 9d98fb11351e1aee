"""Evaluation, inspection and plots of trained models."""
