"""From an order of pairs to steps, and from a step to the extents and strides that a device sees."""
