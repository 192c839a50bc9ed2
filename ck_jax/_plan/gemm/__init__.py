"""Planners for the GEMM kernels."""
