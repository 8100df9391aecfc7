"""Products of float64 and of integers, made of exact products of int8 matrices on tensor cores.

family    chooses the tile, the splits and the chunks
launches  has what both kinds share: tables of offsets, planes of bytes, and their products
moduli    float64 by residues, with its guard. Its kernels' module explains the method
digits    integers by their bytes

Every kernel takes any layout at run time, so the same few serve as generic and as specialised kernels.
"""
