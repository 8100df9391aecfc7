"""Running sums along one axis."""
