"""From the text of an equation, and its operands' shapes, to a `Network`."""
