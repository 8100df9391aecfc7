"""Slices as Dask tasks."""
