"""One module for each command, loaded on use. Those that run jobs wake the GPU before NumPy loads."""
