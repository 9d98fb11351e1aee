"""Compatibility with libffm and xLearn: presets, model files and the Python API."""
