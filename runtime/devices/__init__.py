"""What holds buffers and runs contractions. `registry` opens one by its name."""
