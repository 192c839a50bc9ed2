"""Mixtures of experts: the grouped GEMM, and the layer that is made of two."""
