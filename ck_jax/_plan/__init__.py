"""Pure functions from a problem and an architecture to kernel launches. May import `_programs`.

Each folder's `select.py` is its entry: it yields the plans for one call, best first.

gemm/        `gemm`, `mlp`, `einsum`, `dot_general`, `grouped_gemm`, `moe`, `linear_cross_entropy`
conv/        `conv` and `conv_transpose`
attention/   `attention`
rows/        `layer_norm`, `rms_norm`, `group_norm`, `elementwise`, `quantize` and the casts
rearrange/   `image_to_column` and `column_to_image`

architectures.py  the chips, as data
launch.py         what a planner returns: a `Plan` of `Launch`es over `Buffer`s
members.py        the parts of the `struct Problem` that a launch's source defines
sizes.py          sizes that may be known only at the launch

`tuning.json` knows a plan by a hash of its `repr`, which holds its sources. So a change to a name
in generated code, or to a field of a class in `launch.py`, discards users' measurements.
"""
