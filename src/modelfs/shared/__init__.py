"""The shared tier: files, engines and names that a fleet keeps in one store."""
