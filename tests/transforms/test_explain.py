"""`ck.explain` on whole programs: source lines, counts, remedies, FLOPs, arguments and profiles."""

import inspect
import re
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.reports import PRODUCT, W, X, array, counts, line_of, on_cpu

import ck_jax as ck


def layer(x, w):
    with jax.named_scope("block"):
        h = ck.rms_norm(x)
        return ck.gemm(h, w, epilogue=jnp.tanh)


class TestRows:
    def test_equal_layers_are_one_row_under_their_line_and_scope(self):
        def model(x, w):
            for k in range(12):
                with jax.named_scope(f"layer_{k}"):
                    x = layer(x, w)
            return x

        report = ck.explain(model, X, W)
        assert [(r.file, r.line, r.scope, r.op, r.count, r.fused) for r in report.rows] == [
            (__file__, line_of(layer, "rms_norm"), "layer_*/block", "rms_norm", 12, ""),
            (__file__, line_of(layer, "gemm"), "layer_*/block", "gemm", 12, "tanh"),
        ]
        assert len(report.kernels) == 24
        assert f"Symbols: {report.kernels[0].name}, {report.kernels[1].name}" in str(report)
        heading = rf"test_explain.py:{line_of(layer, 'gemm')} \[layer_\*/block\]  return ck.gemm"
        row = r"12 +forward +gemm +f32\[8,16\] @ f32\[16,16\] +tanh"
        assert re.search(rf"{heading}.*\n +{row}\n", str(report))

    @pytest.mark.parametrize("explain", [ck.explain, on_cpu], ids=["kernels", "fallbacks"])
    def test_equal_calls_on_two_lines_each_have_a_row(self, explain):
        def twice(x):
            y = ck.rms_norm(x)
            return ck.rms_norm(y)

        rows = explain(twice, X).rows
        assert [row.line for row in rows] == [line_of(twice, "norm(x)"), line_of(twice, "norm(y)")]
        assert [row.reason is None for row in rows] == [explain is ck.explain] * 2

    def test_a_jitted_layer_counts_at_each_call(self):
        jitted = jax.jit(layer)
        report = ck.explain(lambda x, w: jitted(jitted(jitted(x, w), w), w), X, W)
        assert [(row.line, row.count) for row in report.rows] == [
            (line_of(layer, "rms_norm"), 3),
            (line_of(layer, "gemm"), 3),
        ]

    @pytest.mark.parametrize("unroll", [1, 2])
    def test_a_scan_counts_its_trips_in_every_pass(self, unroll):
        def loss(ws, x):
            def body(x, w):
                return jax.checkpoint(layer)(x, w), None

            return lax.scan(body, x, ws, unroll=unroll)[0].sum()

        report = on_cpu(jax.value_and_grad(loss), array(5, 16, 16), X)
        assert counts(report, "gemm") == {"forward": 5, "recomputed": 5, "backward": 10}
        assert counts(report, "rms_norm") == {"forward": 5, "recomputed": 5, "backward": 5}
        places = {(row.line, row.scope) for row in report.rows if row.op == "gemm"}
        assert places == {(line_of(layer, "gemm"), "block")}
        assert report.flops == 20 * PRODUCT

    def test_a_launch_in_a_loop_is_one_of_the_kernels(self):
        def nested(x):
            inner = partial(lax.fori_loop, 0, 3, lambda _, x: ck.rms_norm(x))
            return lax.fori_loop(0, 4, lambda _, x: inner(x), x)

        report = ck.explain(nested, X)
        assert len(report.kernels) == 1
        assert str(report).startswith("12 kernel launches\n")

    def test_counts_that_the_data_decide_are_marked(self):
        def branching(x, w):
            x = lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w, x)
            x = lax.cond(x.sum() > 0, lambda: x @ w, lambda: x)
            return x @ w

        report = on_cpu(branching, X, W)
        assert [row.depends_on_data for row in report.rows] == [True, True, False]
        assert len(re.findall(r"1\? +forward", str(report))) == 2

    def test_only_the_branch_for_the_platform_counts(self):
        def portable(x, w):
            return lax.platform_dependent(x, w, tpu=jnp.matmul, cpu=ck.gemm, default=ck.gemm)

        (row,) = on_cpu(portable, X, W).rows
        assert (row.op, row.count, row.depends_on_data) == ("gemm", 1, False)

    def test_an_op_that_is_explained_alone_has_the_line_of_explain(self):
        line = inspect.currentframe().f_lineno + 1
        (row,) = ck.explain(ck.rms_norm, X).rows
        assert (row.file, row.line) == (__file__, line)

    @pytest.mark.parametrize(
        "norm", [ck.layer_norm, ck.rms_norm, partial(ck.group_norm, num_groups=2)]
    )
    def test_a_norm_lists_only_what_was_added_to_it(self, norm):
        (row,) = on_cpu(norm, (X, X), epilogue=jnp.tanh, out_dtype=jnp.bfloat16).rows
        assert row.op == getattr(norm, "func", norm).__name__
        assert row.fused == "add, tanh"
        assert row.types.endswith("-> bf16")

    def test_no_line_of_the_text_is_wider_than_100_columns(self):
        def loss(x, w):
            with jax.named_scope("a_long_name/" * 12):
                y = ck.gemm(x, w, epilogue=lambda y: jnp.sort(jax.nn.gelu(y) * jax.nn.mish(y)))
                return (y @ y.mT).sum()

        x, w = array(128, 64, 32, 16, 4096, dtype=jnp.bfloat16), array(128, 64, 32, 4096, 14336)
        text = str(on_cpu(jax.grad(loss, (0, 1)), x, w))
        assert "bf16[128,64,32,16,4096]" in text
        assert max(map(len, text.splitlines())) <= 100


def convolve(x, w, **options):
    options = {"window_strides": (1, 1), "padding": "VALID", **options}
    return lax.conv_general_dilated(x, w, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def strided_gradient(x, w):
    return jax.grad(lambda x: convolve(x, w, window_strides=(2, 2)).sum())(x)


def halves(y):
    gate, up = jnp.split(y, 2, -1)
    return gate * up


FLOPS = {
    "batch": (ck.gemm, [(3, 1, 8, 16), (5, 16, 4)], 2 * 15 * 8 * 16 * 4),
    "transposed": (
        partial(ck.gemm, transpose_a=True, transpose_b=True),
        [(16, 8), (4, 16)],
        2 * 8 * 16 * 4,
    ),
    "pair": (lambda x, w: ck.gemm(x, (w, w)), [(8, 16), (16, 4)], 2 * 8 * 16 * 8),
    "halves": (partial(ck.gemm, epilogue=halves), [(8, 16), (16, 4)], 2 * 8 * 16 * 4),
    "vmap": (jax.vmap(ck.gemm, (None, 0)), [(8, 16), (3, 16, 4)], 2 * 3 * 8 * 16 * 4),
    "gradient": (
        jax.value_and_grad(lambda x, w: ck.gemm(x, w).sum(), (0, 1)),
        [(3, 8, 16), (16, 4)],
        3 * 2 * 24 * 16 * 4,
    ),
    "tangent": (lambda *xs: jax.jvp(ck.gemm, xs, xs), [(8, 16), (16, 4)], 3 * 2 * 8 * 16 * 4),
    "einsum": (partial(jnp.einsum, "bijk,bjkl->bil"), [(2, 3, 5, 7), (2, 5, 7, 11)], 2 * 2310),
    "dead": (lambda x, w: (x @ w, ck.gemm(x, w), x)[2], [(8, 16), (16, 4)], 0),
    "empty": (ck.gemm, [(0, 16), (16, 4)], 0),
    "ragged": (
        lambda x, w: lax.ragged_dot(x, w, jnp.array([3, 5])),
        [(8, 16), (2, 16, 4)],
        2 * 8 * 16 * 4,
    ),
    "convolution": (convolve, [(2, 6, 6, 3), (3, 3, 3, 5)], 2 * (2 * 4 * 4 * 5) * 27),
    "groups": (
        partial(convolve, feature_group_count=2),
        [(1, 3, 3, 4), (3, 3, 2, 6)],
        2 * 6 * 18,
    ),
    "stride's gradient": (strided_gradient, [(1, 8, 8, 3), (2, 2, 3, 5)], 2 * (4 * 4 * 5) * 12),
}


class TestFlops:
    @pytest.mark.parametrize("case", FLOPS)
    def test_count(self, case):
        fn, shapes, flops = FLOPS[case]
        assert on_cpu(fn, *(array(*shape) for shape in shapes)).flops == flops

    def test_a_symbolic_size_counts_as_one(self):
        x = array(*jax.export.symbolic_shape("batch, 8, 16"))
        report = on_cpu(lambda x, w: layer(x, w) @ w, x, W)
        assert report.flops == 2 * PRODUCT
        assert "f32[batch,8,16] @ f32[16,16]" in str(report)

    def test_share(self):
        def model(x, w):
            x = lax.fori_loop(0, 3, lambda _, x: layer(x, w), x)
            return x @ w

        report = ck.explain(model, X, W)
        assert (report.kernel_flops, report.flops) == (3 * PRODUCT, 4 * PRODUCT)
        assert "Kernels run 75.0% of the products' FLOPs: 12.29 kFLOP of 16.38 kFLOP" in str(report)
        assert not report.fallbacks

    @pytest.mark.parametrize("kind", ["Explicit", "Auto", "Manual"])
    def test_a_mesh_counts_all_its_devices(self, cpu_devices, kind):
        axis_type = AxisType.Auto if kind == "Auto" else AxisType.Explicit
        mesh = jax.make_mesh((4,), ("d",), (axis_type,), devices=cpu_devices)

        def model(x, w):
            return ck.gemm(x, w) @ w

        if kind == "Manual":
            model = jax.shard_map(model, in_specs=(P("d"), P()), out_specs=P("d"))
        with jax.set_mesh(mesh):
            report = ck.explain(model, array(8, 16, sharding=NamedSharding(mesh, P("d"))), W)
        assert (report.kernel_flops, report.flops) == (PRODUCT, 2 * PRODUCT)
        assert [(row.op, row.count) for row in report.rows] == [("gemm", 1), ("dot_general", 1)]

    @pytest.mark.compilers("hiprtc")
    def test_a_product_in_xla_does_not_count_for_the_kernel_after_its_sum(self, cpu_devices):
        mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,), devices=cpu_devices)
        x = array(4096, 1024, sharding=NamedSharding(mesh, P(None, "d")))
        w = array(1024, 4096, sharding=NamedSharding(mesh, P("d")))
        with jax.set_mesh(mesh), ck.backend("auto"):
            report = ck.explain(
                ck.gemm, x, w, epilogue=jax.nn.gelu, out_sharding=P(), arch="gfx942"
            )
        assert [kernel.name for kernel in report.kernels] == ["ck_elementwise"]
        assert (report.kernel_flops, report.flops) == (0, 2 * 4096 * 1024 * 4096)

    def test_another_librarys_kernel_is_named_as_not_counted(self):
        report = on_cpu(lambda x, w: jax.ffi.ffi_call("theirs", X)(x @ w), X, W)
        assert "Products within ffi_call are not counted" in str(report)


def under_xla(x):
    with ck.backend("xla"):
        return ck.gemm(x, x.T)


def with_epilogue(op, epilogue):
    return lambda x: op(x, epilogue=epilogue)


def square(x, **options):
    return ck.gemm(x, x.T, **options)


def long_function(y):
    for _ in range(501):
        y = lax.sin(y)
    return y


# Each is a function of X, some words of the reason, and some of the remedy.
REMEDIES = {
    "sort": (with_epilogue(ck.rms_norm, jnp.sort), "sort of", "outside the op"),
    "reduction": (with_epilogue(square, jax.nn.softmax), "only in a norm", "Reduce the op's"),
    "other axis": (with_epilogue(ck.rms_norm, lambda y: y - y.max(0)), "normalized", "those axes"),
    "blocks": (
        with_epilogue(ck.rms_norm, partial(ck.quantize, dtype=jnp.int8, block=6)),
        "quantization blocks",
        "power of two",
    ),
    "shape": (
        lambda x: ck.elementwise(lambda x, s: (x * s, jnp.tanh(s)), x, x[0]),
        "does not fit",
        "close over it",
    ),
    "slice": (
        with_epilogue(
            ck.rms_norm, lambda y: jnp.tanh(lax.slice_in_dim(y, 0, 16, 2, 1))[::-1] + y[:, :8]
        ),
        "waits for",
        "the slice last",
    ),
    "int4": (lambda x: ck.rms_norm(x.astype(jnp.int4)), "reads int4", "as int8"),
    "length": (with_epilogue(ck.rms_norm, long_function), "no more than 500", "several ops"),
    "lone cast": (lambda x: ck.saturate_cast(x, jnp.int8), "alone", "inside a prologue"),
    "columns": (lambda x: ck.quantize(x, jnp.int8, axis=0), "as fast", "Quantize along the last"),
    "small norm": (ck.rms_norm, "too small", "ck.backend('kernel')"),
    "small GEMM": (square, "so small a GEMM", "ck_jax tune"),
    "small image": (lambda x: ck.image_to_column(x, (3,)), "too small", "ck.backend('kernel')"),
    "copied operand": (
        lambda x: ck.einsum("ibk,jbk->bij", *[x.reshape(8, 2, 8)] * 2),
        "copied before",
        "batch axes first",
    ),
    "transposed result": (
        lambda x: ck.einsum("bik,bjk->ibj", *[x.reshape(2, 8, 8)] * 2),
        "transposed after",
        "Order the result's axes",
    ),
    "diagonal": (lambda x: ck.einsum("kk,kl->kl", x[:, :8], x), "diagonal", "once"),
    "inner product": (lambda x: ck.einsum("ij,ij->i", x, x), "few products", "None is needed"),
    "complex": (lambda x: ck.einsum("ik,jk->ij", x * 1j, x), "no kernel computes", "types"),
    "xla": (under_xla, "backend is 'xla'", "Leave out"),
    "plain": (lambda x: x @ x.T, "plain JAX", "ck.gemm"),
    "attention": (
        lambda x: jax.nn.dot_product_attention(*[x[:, None]] * 3),
        "attention",
        "ck.attention",
    ),
    "tangent": (lambda x: jax.jvp(square, (x,), (x,))[1], "forward-mode", "jax.grad"),
}


class TestWhatStaysWithXla:
    @pytest.mark.parametrize("case", REMEDIES)
    def test_has_a_reason_and_a_remedy(self, case):
        fn, reason, remedy = REMEDIES[case]
        legend = str(on_cpu(fn, X)).split("\n\n")[2]
        entries = [" ".join(entry.split()) for entry in re.split(r"(?m)^\(\d+\) ", legend)]
        (entry, *_) = (entry for entry in entries if reason in entry)
        assert remedy in entry.split("Remedy: ")[1]

    def test_a_reason_that_states_its_remedy_gets_no_other(self):
        with ck.backend("auto"):
            text = str(ck.explain(ck.gemm, array(512, 512), array(512, 512), arch="gfx942"))
        assert "ck_jax tune" in text and "Remedy" not in text

    def test_a_step_that_does_not_fuse_is_listed_at_each_line(self):
        def model(x):
            y = ck.rms_norm(x, epilogue=jnp.sort)
            return ck.rms_norm(y, epilogue=jnp.sort)

        report = on_cpu(model, X)
        lines = re.findall(r"test_explain.py:(\d+) .*\n(?:.*forward.*\n)? +part of", str(report))
        assert lines == [str(line_of(model, "norm(x")), str(line_of(model, "norm(y"))]
        assert sum("sort" in reason for reason in report.fallbacks) == 1

    def test_advice_is_given_once_for_all_its_lines(self):
        def model(x, w):
            y = ck.gemm(x, w)
            return y + ck.gemm(x, w)

        report = on_cpu(model, array(8, 16, dtype=jnp.bfloat16), W)
        lines = re.findall(r"test_explain.py:(\d+)", str(report).partition("Advice")[2])
        assert lines == [str(line_of(model, "y = ")), str(line_of(model, "return"))]
        assert len(report.advice) == 1


@dataclass
class Config:  # neither a pytree nor hashable
    layers: int


class TestArguments:
    def test_keywords_and_static_values(self):
        def model(x, config, kind, *, w, fn, repeats):
            for _ in range(config.layers * repeats):
                x = ck.gemm(x, w, epilogue=fn, out_dtype=kind)
            return x, "a result that is no array"

        report = on_cpu(model, X, Config(3), np.float32, w=W, fn=jnp.tanh, repeats=2)
        assert [(row.count, row.fused) for row in report.rows] == [(6, "tanh")]

    def test_a_number_is_traced_by_position_and_static_by_keyword(self):
        seen = []

        def model(x, by_position, by_keyword):
            seen.extend([by_position, by_keyword])
            return x

        on_cpu(model, X, 2.0, by_keyword=3.0)
        assert isinstance(seen[0], jax.core.Tracer) and seen[0].weak_type
        assert type(seen[1]) is float

    @pytest.mark.parametrize(
        "fn",
        [
            lambda x, n: ck.rms_norm(x.reshape(n, -1)),
            lambda x, n: ck.rms_norm(x[:n]),
            lambda x, n: ck.rms_norm(x if n > 1 else -x),
            lambda x, n: ck.group_norm(x, n),
            lambda x, n: ck.group_norm(x, n.bit_length()),
            jax.jit(lambda x, n: ck.rms_norm(x), static_argnums=1),
        ],
    )
    def test_a_number_whose_value_is_needed_is_static(self, fn):
        assert [row.count for row in on_cpu(fn, X, 2).rows] == [1]

    def test_a_number_that_jax_cannot_hold_is_static(self):
        report = on_cpu(lambda x, n: ck.rms_norm(x, eps=1 / n), X, 2**40)
        assert [row.count for row in report.rows] == [1]

    def test_a_function_that_closes_over_tracers(self):
        reports, bias = [], np.ones(16, np.float32)

        def step(x, w):
            ref = jax.new_ref(w)
            reports.append(on_cpu(lambda x: ck.gemm(x + bias, w + ref[...]), x))

        jax.eval_shape(step, X, W)
        assert [report.flops for report in reports] == [PRODUCT]

    def test_an_error_of_the_function_is_raised(self):
        with pytest.raises(ValueError, match="eps is -1"):
            on_cpu(lambda x, n: ck.rms_norm(x * n, eps=-1), X, 2)

    def test_a_ref(self):
        def model(x, out):
            out[...] = ck.rms_norm(x)

        assert len(on_cpu(model, X, jax.new_ref(jnp.zeros(X.shape))).rows) == 1


def test_each_call_has_its_name_scope_and_line_for_a_profile():
    def model(x, w):
        with jax.named_scope("first"):
            y = ck.rms_norm(x)
        return layer(y, w)

    text = jax.jit(model).lower(X, W).compile().as_text()
    calls = re.findall(r'%(\w+)\S* = .*custom-call.*op_name="(.*?)" stack_frame_id=(\d+)', text)
    frames = dict(re.findall(r"(?m)^(\d+) \{file_location_id=(\d+)", text))
    lines = dict(re.findall(r"(?m)^(\d+) \{file_name_id.*? line=(\d+)", text))
    assert [(name, path.split("/")[1], int(lines[frames[k]])) for name, path, k in calls] == [
        ("ck_norm_f32_8x16", "first", line_of(model, "rms_norm")),
        ("ck_norm_f32_8x16", "block", line_of(layer, "rms_norm")),
        ("ck_gemm_f32_8x16_f32_16x16", "block", line_of(layer, "gemm")),
    ]
