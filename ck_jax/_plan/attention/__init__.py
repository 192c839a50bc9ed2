"""Plans attention and its gradients.

select.py       the entry: Hopper's kernels, and then the portable ones
spec.py         a call without its shapes
problem.py      a call with its shapes, as one strided matrix for each head
verdicts.py     when `auto` prefers XLA
hopper.py       Hopper's kernels, with their tile sizes in hopper_tiling.py
score_forms.py  rewrites a score function so that those kernels spend less on it
tiled.py        the portable kernels, with their tile sizes in tiling.py
captured.py     their gradients of the arrays that a score function closes over
parts.py        their partial sums, where several blocks share a gradient
members.py      the C++ of the matrices, and of the score, mask and dropout functions
tile_lists.py   the launches that list the tiles which a mask leaves visible
filling.py      the launch that adds the hidden keys' share, where their score is not -inf
merge.py        the launch that merges a forward which was split along the keys
"""
