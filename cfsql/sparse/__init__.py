"""Sparse matrices and top-k selection on arrays. Only `kernel` and `product` import Numba."""
