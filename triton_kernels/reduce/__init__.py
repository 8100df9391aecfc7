"""Multiplying and summing without tensor cores, which can run any step."""
