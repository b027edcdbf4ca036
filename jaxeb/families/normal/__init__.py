"""The normal prior for normal data."""
