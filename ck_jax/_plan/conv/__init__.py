"""Plans a convolution's three passes: the forward, the image gradient and the weight gradient.

select.py     the entry: tries the kernels in turn, and sends a 1x1 window to the GEMM's planners
windows.py    a pass without its shapes, as a `GemmSpec` holds it
problem.py    a pass with its shapes
depthwise.py  one channel in each group, in registers; depthwise_window.py sizes a thread's window
patch.py      a few channels in each group, in shared memory; patch_tiling.py sizes a block's patch
stencil.py    the geometry of an axis, and the other members that those two kernels share
hopper.py     an implicit GEMM on Hopper's kernel
implicit.py   any pass as an implicit GEMM, and its plans on the portable kernel
cpu.py        the CPU's kernel
"""
