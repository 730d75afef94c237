"""Fills cache files from an origin, by ranges."""
