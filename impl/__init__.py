"""Sparse operators that are right on every layout."""
