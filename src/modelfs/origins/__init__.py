"""Where listings and bytes come from."""
