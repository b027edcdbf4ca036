"""Numerical building blocks. Nothing here knows any statistics."""
