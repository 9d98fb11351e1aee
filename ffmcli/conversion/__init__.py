"""Conversion of tables to libffm text."""
