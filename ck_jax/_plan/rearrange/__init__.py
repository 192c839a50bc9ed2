"""Plans `image_to_column` and `column_to_image`.

select.py    the entry: picks one of the four kernels below
geometry.py  windows over an image, which convolutions use too
problem.py   a call with its shapes, and what all its launches share
direct.py    any geometry
narrow.py    channels last, with few or odd channels
planar.py    channels first
cpu.py       the CPU's kernel

Percentages in this package are of a copy's bandwidth, on an H100 in bfloat16.
"""
