"""Plans for programs over rows: norms, elementwise functions, and their backwards.

select.py    the entry: a task's plans, best first
partials.py  the entry for other ops, whose kernels leave partial results to reduce
task.py      a program with its buffers, and how to derive one from another
views.py     the buffers that it reaches through index maps or gathers, and their vectors
joins.py     makes those views, with one for all the pieces of a concatenation
schedule.py  which launches it takes: one if a row fits on chip, else partial results and more
sweep.py     one launch: which axes are columns, rows and groups, and what it stores
tiling.py    its spread over threads and blocks, as gpu.py, interleaved.py or cpu.py chooses
indexing.py  the buffers' addresses, as C++
stages.py    its program as the kernel runs it, in stages
compute.py   those stages, as C++
moments.py   a row's mean and variance, from sums over it or over its parts
reuse.py     the values that later stages read, where computing them again would cost too much
source.py    the launch, and the rest of its `Problem`
"""
