"""Meeting a memory limit: slices of a stage, and files between stages."""
