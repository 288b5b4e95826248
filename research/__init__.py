"""Whole systems, one folder each."""
