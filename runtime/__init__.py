"""Runs a plan on a device: buffers, transfers and launches."""
