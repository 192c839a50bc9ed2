"""From a JAX function to one kernel's flat program, and from that to C++.

It imports no other subpackage. In the order of the work:

trace     trace.py makes a jaxpr a list of steps (function.py). markers.py has our own primitives
          among those, and steps.py, moves.py and static_indices.py say what each kind of step does
rewrite   widening.py, narrowing.py, halves.py, exponentials.py and softmax_rules.py change a
          function so that more of it fuses
split     split.py cuts it into XLA's steps and the kernel's (region.py), by sorter.py, attempts.py
          and homes.py. space.py and coordinates.py say where an array lies in the kernel's space
flatten   flatten.py, nodes.py and lookups.py make a `Program` (program.py) of the scalar ops in
          elementwise.py. demand.py, access.py and buffers.py find how it reaches each array: whole,
          through an index map (index_map.py) or transposed (permutations.py)
simplify  idioms.py and commuting.py change a program
run       emit.py writes it as C++. interpret.py runs it in plain JAX, with mapping.py, casts.py and
          reducers.py

dtypes.py, shards.py and jit_shardings.py are helpers for types and shardings, which all layers use.
"""
