"""Calls inside `scan` and `while_loop`, where XLA would otherwise copy arrays or repeat kernels.

stacks.py        wraps JAX's lowering of loops, so that a GEMM reads stacked weights in place
origins.py       follows an operand back to the stack from which it was sliced
layers.py        gives a custom call and its plan the stack and an index, in place of the slice
scan_outputs.py  keeps XLA from running a kernel twice for a result that is also stacked
"""
