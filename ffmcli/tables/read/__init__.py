"""Readers that convert table files and data frames to blocks of cells."""
