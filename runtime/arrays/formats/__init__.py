"""One module for each format of array file, loaded on use."""
