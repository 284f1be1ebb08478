"""Numba kernels. Generic workers split the work, and call small kernels made for one row shape."""
