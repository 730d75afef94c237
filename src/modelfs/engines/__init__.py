"""Builds engines from models, once each, and keeps them in the cache."""
