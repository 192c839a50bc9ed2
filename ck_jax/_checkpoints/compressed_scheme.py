"""Reads from a compressed-tensors config how a layer's weight is stored."""

from typing import NamedTuple

from ck_jax._checkpoints.inputs import Config

# The types of values that each format stores.
_TYPES = {
    "pack-quantized": ("int",),
    "int-quantized": ("int",),
    "float-quantized": ("float",),
    "naive-quantized": ("int", "float"),
}
_STRATEGIES = ("tensor", "channel", "group", "block")
# The others order the rows only while they are calibrated.
_STORED_ORDERS = (True, "group", "dynamic")


class Scheme(NamedTuple):
    is_packed: bool
    is_float: bool
    bits: int
    symmetric: bool
    strategy: str
    rows: int | None  # of a block, along K; None for all
    columns: int | None  # along N
    ordered: bool

    @property
    def packs_zeros(self) -> bool:
        return self.is_packed and self.strategy in ("channel", "group")

    def block(self, k: int, n: int) -> tuple[int, int]:
        return self.rows or k, self.columns or n


def scheme_of(config: Config) -> Scheme:
    config.refuse("transform_config", "Such a model may need its activations transformed too.")
    config.part("sparsity_config", {}).choice("format", ("dense",), "dense")
    groups = config.part("config_groups")
    parts = {name: groups.part(name) for name in groups.entries}
    schemes = {name: _scheme(config, x) for name, x in parts.items() if x.get("weights", None)}
    if not schemes:
        raise ValueError("None of the config's config_groups has 'weights'.")
    if len({*schemes.values()}) > 1:
        raise ValueError(
            f"The config_groups {list(schemes)} store weights in different ways, and the tensors "
            "do not say which is theirs. Give a copy of the config with only this layer's group."
        )
    return schemes.popitem()[1]


def _scheme(config: Config, group: Config) -> Scheme:
    layout = (group if group.get("format", None) else config).choice("format", tuple(_TYPES))
    weights = group.part("weights")
    is_float = weights.choice("type", _TYPES[layout], "int") == "float"
    weights.refuse("dynamic", "A weight's scales must be stored.")
    group_size = weights.get("group_size", None)
    implied = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    strategy = weights.choice("strategy", _STRATEGIES, implied)
    rows, columns = None, None if strategy == "tensor" else 1
    if strategy == "group":
        rows = weights.group_size(0)
    elif implied == "group":
        raise weights.unsupported("group_size", f"The strategy {strategy!r} has no groups.")
    elif strategy == "block":
        columns, rows = weights.sizes("block_structure", 2)
    order = weights.choice("actorder", (False, "weight", "static", *_STORED_ORDERS), False)
    return Scheme(
        is_packed=layout == "pack-quantized",
        is_float=is_float,
        bits=weights.choice("num_bits", (8,) if is_float else (4, 8), 8),
        symmetric=weights.choice("symmetric", (True, False), True),
        strategy=strategy,
        rows=rows,
        columns=columns,
        ordered=strategy == "group" and order in _STORED_ORDERS,
    )
