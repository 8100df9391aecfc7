"""The numbers that the launches and the kernels of float64 by residues share."""

# Pairwise coprime, and the largest whose residues fit int8. With one fewer, normal data would fail the guard.
MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193)
PASSED, CORRECTED, NATIVE = 0, 1, 2  # what a cell's flag says of it
