"""The FUSE side: the device, the relay, the pyfuse3 operations and the node table."""
