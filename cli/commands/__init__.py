"""One module for each command, loaded when it is used. Those that run jobs start the GPU before NumPy loads."""
