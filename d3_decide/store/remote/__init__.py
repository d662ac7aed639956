"""Fetching from Hugging Face and from Releases."""
