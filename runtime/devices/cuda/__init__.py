"""The `cuda` device, through the driver or through torch."""
