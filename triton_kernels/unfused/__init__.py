"""A fused step as the launches of its separate parts, block by block."""
