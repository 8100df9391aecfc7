"""A plan as plain data and as a table."""
