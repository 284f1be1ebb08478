"""Triton kernels. Tables with one signature share each launch."""
