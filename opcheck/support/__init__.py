"""Helpers that know nothing of specs or checks."""
