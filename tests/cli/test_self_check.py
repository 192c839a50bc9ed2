"""`python -m ck_jax`, and the block that it ends with."""

import re
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, custom_calls, f64, has_gpu, random_array, rounded, run

import ck_jax as ck
from ck_jax._cli import examples
from ck_jax._cli.main import main
from ck_jax.bench import AGREEMENT, compile_generator, compile_rival, compile_under, largest_errors


def test_a_jitted_vmapped_block_is_three_custom_calls():
    images, position = random_array((3, 8, 8, 3)), random_array((2, 2, 40), seed=1)
    weights, bias = random_array((48, 40), seed=2, scale=48**-0.5), random_array(40, seed=3)

    def block(image):
        patches = ck.image_to_column(image, (4, 4), strides=4)
        tokens = ck.gemm(
            patches, weights, epilogue=lambda acc: jax.nn.gelu(acc + bias), precision="highest"
        )
        return ck.layer_norm((tokens, position))

    patches = f64(images).reshape(3, 2, 4, 2, 4, 3).swapaxes(2, 3).reshape(3, 2, 2, 48)
    h = patches @ f64(weights) + bias
    h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) + position
    expected = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)
    targets = custom_calls(jax.vmap(block), images)
    assert sorted(targets) == ["ck_jax_gemm", "ck_jax_norm", "ck_jax_rearrange"]
    assert_close(run(jax.vmap(block), images), expected, magnitude=8)


def test_the_command_prints_backend_error_and_time(monkeypatch):
    monkeypatch.delenv("CK_JAX_BACKEND")
    command = [sys.executable, "-m", "ck_jax", "--only", "column to image"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"column to image +jit +kernel +1 +\de[-+]\d+ +\d+ +\d+ +[\d.]+x", output)
    assert "passed" in output


needs_no_gpu = pytest.mark.skipif(has_gpu(), reason="this is what a machine with no GPU prints")


@needs_no_gpu
def test_an_emulated_row_is_set_apart_and_has_no_time(monkeypatch, capsys):
    monkeypatch.delenv("CK_JAX_BACKEND")
    assert main(["--only", "GEMM, int8"]) == 0
    output = capsys.readouterr().out
    assert re.search(
        r"(?s)in XLA.*not timed.*GEMM, int8 +jit +emulate:gfx942 +1 +0e\+00 *\n", output
    )
    assert "µs" not in output


@needs_no_gpu
def test_with_no_compiler_the_command_says_so_and_passes(monkeypatch, capsys):
    monkeypatch.delenv("CK_JAX_BACKEND")
    monkeypatch.setenv("CXX", "absent++")
    assert main(["--only", "RMS norm to int8"]) == 0
    assert re.search(
        r"(?s)jit +xla +0 .*need a C\+\+ compiler", " ".join(capsys.readouterr().out.split())
    )


@pytest.mark.gpu
def test_every_example_passes_on_the_gpu(capsys):
    assert main([]) == 0
    assert "xla" not in capsys.readouterr().out


@pytest.mark.parametrize("name", examples.EXAMPLES)
def test_an_example_s_rival_computes_the_same(name):
    example = examples.EXAMPLES[name][0](examples.EMULATED)
    arrays = operands = compile_generator(example.inputs)(np.uint32(0))
    if example.plain_inputs:
        x, values, scales, *zero_points = arrays
        operands = x, ck.dequantize(ck.Quantized(values, scales, (128, 1), x.dtype, *zero_points))
    ours = compile_under("xla", example.fn, *arrays)(*arrays)
    theirs = compile_rival(example.plain, *(spec.struct for spec in example.rival.inputs))(
        *operands
    )
    for got, want in zip(jax.tree.leaves(theirs), jax.tree.leaves(ours), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert largest_errors([got], [want])[0] < AGREEMENT


def test_a_mismatch_is_a_failure(monkeypatch, capsys):
    make, _ = examples.EXAMPLES["image to column"]

    def with_one_wrong_element(scale):
        example = make(scale)

        def fn(x):
            return example.fn(x).at[0, 1, 2, 3].add(0 if x.dtype == jnp.float64 else 1)

        return replace(example, fn=fn)

    monkeypatch.setitem(examples.EXAMPLES, "planted", (with_one_wrong_element, ("jit",)))
    assert main(["--only", "planted"]) == 1
    assert "planted under jit is WRONG" in capsys.readouterr().out


def test_a_nan_is_the_largest_of_errors():
    expected = random_array(100)
    actual = np.where(np.arange(100) == 7, np.nan, expected)
    errors = largest_errors([rounded(actual, "float32"), expected], [expected, expected])
    assert [float(error) for error in errors] == [np.inf, 0]


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([-np.inf, 5, 2, 2], [-np.inf, 0, 2, 2], 5 / np.sqrt(2)),
        ([1e30, 5e30], [1e30, 1e30], 2),
        ([1e-30, 5e-30], [1e-30, 1e-30], 2),
        ([1, 1], [np.inf, 1], np.inf),
        ([0, 0], [0, 0], 0),
        ([], [], 0),
    ],
)
def test_no_element_hides_the_error_of_another(actual, expected, error):
    (found,) = largest_errors([jnp.array(actual, "float32")], [jnp.array(expected, "float32")])
    assert float(found) == pytest.approx(error, rel=1e-5)


def test_arrays_of_unlike_shapes_are_not_compared():
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3, 4\)"):
        largest_errors([np.ones((3, 1))], [np.ones((3, 4))])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "softmax"], "add + layer norm"),
        (["report", "--only", "softmax"], "GEMM NT"),
        (["report", "--output", "absent/report.md"], "a folder that exists"),
        (["report", "--timeout", "0"], "seconds"),
        (["tune"], "shapes"),
        (["tune", "8x8"], "MxKxN"),
        (["tune", "--script", "absent.py"], "no file"),
    ],
)
def test_wrong_arguments_are_explained(arguments, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert words in capsys.readouterr().err
