"""Showing a report. Nothing here runs an op."""
