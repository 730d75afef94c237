"""Metrics and usage events, for the host's operator alone. The core calls only `hooks`."""
