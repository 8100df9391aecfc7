"""What the commands do, from a request to its output."""
