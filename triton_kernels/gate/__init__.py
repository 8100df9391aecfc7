"""A tiny matrix, such as a quantum gate, applied to a large tensor."""
