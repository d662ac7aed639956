"""Answers the same questions for every row of a file. docs/batch.md describes it."""
