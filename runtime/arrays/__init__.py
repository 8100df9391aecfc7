"""Arrays in memory and in files, read and written by blocks."""
