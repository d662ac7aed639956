"""Learns from labelled rows. It needs the `fit` extra; applying a fit does not."""
