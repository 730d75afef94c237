"""Hugging Face models at plain paths."""
