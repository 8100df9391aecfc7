"""The `cpu` device, on NumPy."""
