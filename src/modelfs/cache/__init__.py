"""Content-addressed files on disk, their index, the budget and eviction."""
