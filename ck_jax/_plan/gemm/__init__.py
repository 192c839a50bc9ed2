"""Plans the GEMM kernels. Convolution and attention use some of these parts too.

select.py          the entry: tries the main loops in turn
spec.py            a call without its shapes: types, layouts, scales, groups and the epilogue
problem.py         a call with its shapes, as batches of strided matrices
permuted.py        rewrites a transposed result as strides and index maps
untimed.py         when `auto` trusts a kernel on a chip on which it has not been timed

The main loops:

streaming*.py      for a few rows: the plan, its layouts and their costs
sorting.py         the launch before it that sorts K by a group index
hopper.py          for Hopper, with TMA and `wgmma`; its parts are listed below
tiled.py           for any GPU, with its tile sizes in tiling.py
cpu.py             for the CPU

What they share:

assemble.py        puts a main loop, its epilogue and any finishing launches into one plan
split_k.py         the launches that clear and add up the splits of K
members.py         the C++ through which a kernel reaches its factors and scales
epilogue.py        the C++ of the fused function
views.py           the epilogue's operands and results, behind their index maps
groups.py          the table of a grouped GEMM's tiles
dequantizing.py    what scales and zero points cost the streaming and tiled loops
units.py, dpp.py   each chip's matrix instructions
windowing.py       A as a convolution's windows, with its C++ in window_members.py

Hopper's parts:

hopper_tiling.py         a configuration: tile, stages, cluster and the order of tiles
hopper_staging.py        the epilogue's share of shared memory
hopper_search.py         the configurations, ranked by the times of hopper_costs.py
hopper_waves.py          cuts off a last wave of tiles that would leave the chip idle
hopper_dequantizing*.py  the configurations and costs of the loop for quantized weights
hopper_launch.py         makes a plan of one configuration
hopper_operands.py       tensor maps, and copies of the factors that TMA cannot read
hopper_groups.py         the tensor maps of a grouped GEMM
hopper_windows.py        the im2col maps of a convolution
"""
