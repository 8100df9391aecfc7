"""The `einsum` command."""
