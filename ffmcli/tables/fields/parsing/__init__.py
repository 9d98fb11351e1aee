"""Parsers for cells that hold dates or lists."""
