"""Follows the results of `dequantize` to their readers, which then read the narrow arrays.

weight.py    an array that is known by the leaves of a `Quantized`, and a product that reads those
folding.py   the pass over a function, which hands each reader to one of the next three
moves.py     reshapes, slices and gathers, done on the leaves
dots.py      a product's operands, in the order and the layout that the kernels want
calls.py     loops, branches and calls, which take the leaves and dequantize inside
"""
