"""What each path in the mount means. Knows nothing of FUSE."""
