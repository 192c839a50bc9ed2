"""Splits, joins and rotary embeddings run in the op's kernel, forward and backward."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from parts_oracle import (
    ROTATIONS,
    check,
    joined_halves,
    left_to_xla,
    pairs_into_halves,
    rotate_half,
    step,
    strided,
)
from support import assert_same_bits, random_array, run

import ck_jax as ck
from ck_jax._programs.flatten import flatten
from ck_jax._programs.space import Space
from ck_jax._programs.split import split
from ck_jax._programs.trace import trace

B, T, K, D = 2, 5, 8, 16


def arrays(*shapes, dtype="float32"):
    return [random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def split_and_rotate(rotate, c, cos, sin):
    heads = c.shape[-1] // (2 * cos.shape[-1]) // 4
    cuts = [2 * heads * 2 * cos.shape[-1], 3 * heads * 2 * cos.shape[-1]]
    q, k, v = (y.reshape(B, len(cos), -1, 2 * cos.shape[-1]) for y in jnp.split(c, cuts, -1))
    return rotate(q, cos[:, None], sin[:, None]), rotate(k, cos[:, None], sin[:, None]), v


def qkv(rotate):
    return lambda ck, x, w, *tables: ck.gemm(
        x, w, epilogue=lambda c: split_and_rotate(rotate, c, *tables)
    )


def assert_all_fuses(fn, args, active, size):
    """XLA touches no array of `size` elements, but for the step's own cotangents."""

    def forward_and_backward(*xs):
        results, pull = jax.vjp(lambda *own: fn(ck, *own, *xs[active:]), *xs[:active])
        return pull(results)

    assert left_to_xla(forward_and_backward, *args, size=size) == set()


@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize("rotate", ROTATIONS)
def test_every_spelling_is_one_pass_over_the_product(rotate, is_gathered):
    def epilogue(c, *tables):
        positions = jnp.arange(T) // 2 if is_gathered else slice(None)
        return split_and_rotate(rotate, c, *(table[positions] for table in tables))

    traced = trace(epilogue, *arrays((B, T, 8 * D), (T, D // 2), (T, D // 2)))
    parts = split(traced.function, Space((B, T, 8 * D)), 1, produced=True)
    program = flatten(parts.region, 1).program
    assert not (parts.obstacles or parts.before or parts.after)
    # Q and K share their tables, their partner and their arithmetic.
    assert len(program.inputs) == 3
    assert [node.op for node in program.nodes].count("partner") == 1
    assert [node.op for node in program.nodes].count("mul") == 2


@pytest.mark.parametrize(
    ("rotate", "width", "rows"),
    [(rotate_half, D, (B, T)), (strided, 12, (B * T,)), (pairs_into_halves, D, (B, T))],
)
def test_qkv_with_rotary_embedding(rotate, width, rows):
    args = arrays((*rows, K), (K, 8 * width), (T, width // 2), (T, width // 2))
    check(qkv(rotate), *args, active=1, calls=3)
    assert_all_fuses(qkv(rotate), args, 1, B * T * width)


@pytest.mark.parametrize("rotate", ROTATIONS[::2])
def test_qk_norm(rotate):
    def fn(ck, x, gamma, cos, sin):
        return ck.rms_norm(x, gamma, epilogue=lambda y: rotate(y, cos[:, None], sin[:, None]))

    args = arrays((B, T, 3, D), (D,), (T, D // 2), (T, D // 2))
    check(fn, *args, active=2, calls=2)
    assert_all_fuses(fn, args, 2, B * T * D)


def test_a_norm_takes_its_heads_from_the_packed_product():
    def fn(ck, x, gamma):
        return ck.rms_norm(x, gamma, prologue=lambda c: c[..., 2 * D : 5 * D].reshape(B, T, 3, D))

    args = arrays((B, T, 8 * D), (D,))
    check(fn, *args, active=2, calls=2)
    assert left_to_xla(lambda *xs: fn(ck, *xs), *args, size=B * T * D) == set()
    # XLA pads the gradient, and may add the other heads' as it does, once that is rounded.
    narrow = [x.astype(jnp.bfloat16) for x in args]
    pulled = step(lambda *xs: fn(ck, *xs), 1)
    assert left_to_xla(pulled, *narrow, size=args[0].size) == {"pad"}


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_group_may_straddle_a_concatenated_skip(channels_first):
    axis = 1 if channels_first else -1

    def fn(ck, x, skip, gamma, beta):
        def joined(*xs):
            return jnp.concatenate(xs, axis)

        options = {"prologue": joined, "epilogue": jax.nn.silu, "channels_first": channels_first}
        return ck.group_norm((x, skip), 4, gamma, beta, **options)

    shapes = [(2, n, 3, 3) if channels_first else (2, 3, 3, n) for n in (16, 8)]
    args = arrays(*shapes, (24,), (24,))
    check(fn, *args, active=4, calls=2)
    assert_all_fuses(fn, args, 4, 2 * 9 * 8)


@pytest.mark.parametrize("halves", [lambda x: jnp.split(x, 2, -1), lambda x: (x[:, :8], x[:, 8:])])
def test_a_packed_gate_has_one_thread_for_each_pair_of_columns(halves):
    def gate(x):
        first, second = halves(x)
        return jax.nn.silu(first) * second

    def fn(ck, x):
        return ck.elementwise(gate, x)

    (x,) = arrays((6, 16))
    check(fn, x, active=1, calls=2)
    assert_all_fuses(fn, [x], 1, 6)
    assert split(trace(gate, x).function, Space(x.shape), 1).region.space.shape == (6, 8)


def test_a_norm_of_a_packed_gate_stores_one_gradient():
    def fn(ck, x):
        return ck.rms_norm(x, prologue=jax.nn.glu)

    check(fn, *arrays((6, 16)), active=1, calls=2)
    assert_all_fuses(fn, arrays((6, 16)), 1, 6 * 8)


EPILOGUES = {
    "stacked parts": lambda c: jnp.unstack(c.reshape(6, 3, 2, 4), axis=1),
    "parts of each head": lambda c: jnp.split(c.reshape(6, 2, 12), 3, -1),
    "some rows": lambda c: [jnp.tanh(c[1:]), c[0, 3:8]],
    "distant columns": lambda c: c[:, :8] * c[:, 8:16] + c[:, 16:],
    "updates": lambda c: c.at[2:, 4:9].add(c[2:, :5]).at[:, 0].multiply(3.0),
    "static dynamic slices": lambda c: lax.dynamic_update_slice(
        c, 2 * lax.dynamic_slice_in_dim(c, 3, 8, axis=1), (0, 11)
    ),
    "an empty part": lambda c: jnp.concatenate([-y for y in jnp.split(c, [9, 24], -1)[::-1]], -1),
    "a join that is larger": lambda c: jnp.concatenate([jnp.sin(c), 2 * c, c[:, :3]], -1),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_parts_of_a_product(name):
    def fn(ck, x, w):
        return ck.gemm(x, w, epilogue=EPILOGUES[name])

    args = arrays((6, K), (K, 24))
    check(fn, *args, active=2)
    assert left_to_xla(lambda *xs: fn(ck, *xs), *args, size=5) == set()


def test_results_are_rounded_once():
    args = arrays((B, T, K), (K, 8 * D), (T, D // 2), (T, D // 2), dtype="bfloat16")
    check(qkv(joined_halves), *args, calls=1)


def test_a_flip_is_no_copy_of_the_argument():
    (x,) = arrays((3, 8))
    _, flipped = run(lambda x: ck.rms_norm(x, prologue=lambda x: x[:, ::-1], return_input=True), x)
    assert_same_bits(flipped, x[:, ::-1].copy())


def test_a_large_operand_on_a_cut_axis_is_read_in_place():
    def fn(ck, x, table, gate):
        return ck.elementwise(lambda y: y.reshape(300, 16, D) * table[:, None] + gate[..., None], x)

    args = arrays((300, 16 * D), (300, D), (300, 16))
    check(fn, *args, active=1, calls=2)
    assert_all_fuses(fn, args, 1, 300 * 16 * D)


def heads_first(c, cos, sin):
    q, k, v = c.reshape(B, T, 3, 2, -1).transpose(2, 0, 3, 1, 4)
    return rotate_half(q, cos, sin), rotate_half(k, cos, sin), v


def heads_alone(c, *_):
    return c.reshape(B, T, 6, -1).swapaxes(1, 2)


@pytest.mark.parametrize("rows", [(B, T), (B * T,)])
@pytest.mark.parametrize("epilogue", [heads_first, heads_alone])
def test_a_gemm_stores_heads_first(epilogue, rows):
    def fn(ck, x, w, *tables):
        return ck.gemm(x, w, epilogue=lambda c: epilogue(c, *tables))

    args = arrays((*rows, K), (K, 6 * D), (T, D // 2), (T, D // 2))
    check(fn, *args, active=1)
    assert left_to_xla(lambda *xs: fn(ck, *xs), *args, size=B * T * D) == set()


@pytest.mark.parametrize(("tokens", "heads", "width"), [(128, 8, 128), (200, 3, 64), (136, 4, 24)])
def test_tiles_of_a_product_go_to_their_heads(tokens, heads, width):
    def fn(ck, x, w):
        return ck.gemm(x, w, epilogue=lambda c: c.reshape(2, tokens, heads, -1).swapaxes(1, 2))

    check(fn, *arrays((2, tokens, 64), (64, heads * width), dtype="bfloat16"), calls=1)


def test_a_norm_stores_heads_first_and_reads_their_cotangents_so():
    def fn(ck, x, gamma, cos, sin):
        return ck.rms_norm(x, gamma, epilogue=lambda y: rotate_half(y.swapaxes(1, 2), cos, sin))

    args = arrays((B, T, 3, D), (D,), (T, D // 2), (T, D // 2))
    check(fn, *args, active=2, calls=2)
    assert_all_fuses(fn, args, 2, B * T * D)


def test_angles_are_computed_once_for_all_heads():
    def fn(x, w, positions):
        def epilogue(c):
            angles = positions[:, None] * 100.0 ** (-jnp.arange(D // 2) / (D // 2))
            return split_and_rotate(rotate_half, c, jnp.cos(angles), jnp.sin(angles))

        return ck.gemm(x, w, epilogue=epilogue)

    args = *arrays((B, T, K), (K, 8 * D)), jnp.arange(T)
    programs = re.findall(r"Program\((.*?)\)", str(jax.make_jaxpr(step(fn, 1))(*args)))
    assert sum("select_n" in program for program in programs) == 2
    assert not any(re.search("cos|sin|pow", program) for program in programs)
    assert not [why for why in ck.explain(step(fn, 1), *args).fallbacks if "fuse" in why]


def test_what_needs_other_rows_of_a_product_says_so():
    def fn(ck, x, w):
        return ck.gemm(x, w, epilogue=lambda c: c[1:] - c[:-1])

    args = arrays((6, K), (K, 24))
    with pytest.raises(ck.UnsupportedError, match=r"slice .* the product's other rows"):
        jax.make_jaxpr(step(lambda *xs: fn(ck, *xs), 0))(*args)


@pytest.mark.parametrize("rotate", ROTATIONS[::2])
def test_where_xla_is_faster_it_gives_the_same_values(rotate):
    args = arrays((B, 64, K), (K, 8 * D), (64, D // 2), (64, D // 2))
    with ck.backend("auto"), jax.default_device(jax.devices("cpu")[0]):
        check(qkv(rotate), *args, calls=0)
