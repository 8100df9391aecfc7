"""Products as tiles in registers, with what follows them: an epilogue, a reduction or a second product."""
