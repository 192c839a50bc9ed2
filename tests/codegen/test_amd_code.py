"""What AMD's compilers make of the GEMM's main loop and of a norm, instruction by instruction."""

import re
import shutil
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from code_objects import code_objects, compiled_by
from lds_banks import conflicts
from support.gemm_cases import Case, problem_of
from support.rocm7_llvm import Rocm7Llvm

import ck_jax as ck
from ck_jax._plan.architectures import architecture
from ck_jax._plan.gemm.tiled import tiled_plans
from ck_jax._runtime.compilers.commands import Clang

pytestmark = pytest.mark.compilers("hiprtc", "clang")

LAYOUTS = ("NN", "NT", "TN", "TT")
SIZE = 4096
ROCM_7 = pytest.param("rocm7", marks=[pytest.mark.rocm, pytest.mark.compilers("rocm7")])


class Step:
    """One turn of the main loop of a large product."""

    def __init__(self, arch, layout, compiler):
        case = Case(SIZE, SIZE, SIZE, out="bfloat16", layout=layout)
        (self.code,) = code_objects(case, *case.shapes(), arch=arch)
        if compiler != "default":
            other = Rocm7Llvm() if compiler == "rocm7" else Clang(shutil.which("clang-22"))
            self.code = compiled_by(other, self.code)
        self.loop = self.code.main_loop()
        self.names = Counter(text.split()[0] for text in self.loop)
        self.products = self.matching("v_mfma")

    def matching(self, pattern):
        return [text for text in self.loop if re.match(pattern, text)]

    def vector_arithmetic(self):
        return {name for name in self.names if re.match("v_(?!mfma)", name)}

    def longest_pause(self):
        marks = "".join("M" if text in self.products else "." for text in self.loop)
        return max(map(len, (2 * marks).split("M")))

    def load_waits(self):
        return {int(count) for count in re.findall(r"vmcnt\((\d+)\)", str(self.loop))}

    def before_barriers(self):
        """For each barrier, the waits since the last access to memory."""
        text = "\n".join(self.matching("s_waitcnt|s_barrier|ds_|buffer_"))
        return re.findall(r"((?:s_waitcnt.*\n)*)s_barrier", text)

    def assert_is_pipelined(self, chip_use):
        launch, cores = self.code.launch, self.code.arch.cores
        rows, columns, _ = map(int, re.findall(r"\d+", launch.name))
        assert SIZE**2 / (rows * columns * cores * -(-launch.grid[0] // cores)) >= chip_use
        assert self.code.scratch_bytes == 0
        assert all(re.fullmatch(r"\S+ (a\[.*?\]), v.*, v.*, \1", text) for text in self.products)
        assert len(self.matching("s_c?branch")) == 1
        assert not self.matching("global_|flat_|scratch_")
        reads = 16 * self.names["ds_read_b128"] + 8 * self.names["ds_read_b64_tr_b16"]
        assert 0 < 64 * reads / len(self.products) <= 140 * (2 if "x32" in self.products[0] else 1)
        assert ["lgkmcnt(0)" in waits for waits in self.before_barriers()] == [True, True]


@pytest.mark.parametrize("compiler", ["default", ROCM_7])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_main_loop_on_gfx942(layout, compiler):
    assert_is_dense(Step("gfx942", layout, compiler))


def test_the_main_loop_on_gfx942_from_the_newest_llvm():
    """`a` is stored along K and `b` across it, so that both of the chip's layouts are there."""
    assert_is_dense(Step("gfx942", "NN", "clang"))


def assert_is_dense(step):
    step.assert_is_pipelined(chip_use=0.93)
    assert step.names["v_mfma_f32_16x16x16_bf16"] / len(step.loop) >= 0.58
    assert step.longest_pause() <= 12
    assert step.vector_arithmetic() <= {"v_perm_b32"}  # no addresses, and no copies of the sums
    assert {name for name in step.names if "ds_" in name} == {"ds_read_b128", "ds_write_b128"}
    # No wait for one factor's next tile ends the loads of the other's.
    assert min(step.load_waits()) >= step.names["buffer_load_dwordx4"] // 2 >= 7


@pytest.mark.parametrize("compiler", ["default", ROCM_7])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_main_loop_on_gfx950(layout, compiler):
    step = Step("gfx950", layout, compiler)
    step.assert_is_pipelined(chip_use=1)
    assert step.names["v_mfma_f32_16x16x32_bf16"] / len(step.loop) >= 0.42
    assert step.longest_pause() <= 14
    assert step.vector_arithmetic() <= {"v_or_b32_e32", "v_add_u32_e32"}  # the stage's offset
    assert not step.matching("ds_write")
    transposed = (layout[0] == "T") + (layout[1] == "N")
    assert step.names["ds_read_b64_tr_b16"] == 32 * transposed

    # The compiler does not guard direct loads. The one wait must leave just the newest tile.
    loads = step.matching("buffer_load")
    assert len(loads) == 16 and all(re.match(r"\w+x4 .* lds", text) for text in loads)
    assert step.load_waits() == {16} and "vmcnt(16)" in step.before_barriers()[1]
    order = "".join(text[0] for text in step.matching("s_barrier|buffer_load|ds_read"))
    assert re.fullmatch("sb+sd+", order)


@pytest.mark.parametrize(
    ("arch", "operands", "kinds"),
    [
        ("gfx942", {}, {"write 16", "read 16"}),
        ("gfx942", {"gating": "pair", "b": "int8"}, {"write 16", "write 8", "read 16"}),
        ("gfx950", {}, {"read 16", "read 8"}),
    ],
    ids=["gfx942", "gfx942 gated int8", "gfx950"],
)
def test_the_main_loop_meets_no_bank_conflict(arch, operands, kinds):
    """`a` is stored along K and `b` across it, so that both of a chip's layouts are there."""
    case = Case(SIZE, SIZE, SIZE, out="bfloat16", **operands)
    (launch,) = next(tiled_plans(problem_of(case), architecture(arch))).launches
    assert conflicts(launch, arch) == dict.fromkeys(kinds, 1)


def test_a_norm_requests_all_before_it_waits_and_rounds_briefly():
    x, gamma = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((8192, SIZE), (SIZE,)))
    (code,) = code_objects(ck.rms_norm, x, gamma, arch="gfx942")
    program = list(code.instructions().values())
    order = "".join(text[0] for text in program if re.search("global_load|vmcnt", text))
    assert re.fullmatch("g{4}s+", order)

    def vector_instructions(dtype):
        wide = jax.ShapeDtypeStruct((SIZE, SIZE), jnp.float32)
        (code,) = code_objects(
            lambda x: ck.elementwise(lambda v: (-v).astype(dtype), x), wide, arch="gfx942"
        )
        names = Counter(text.split()[0] for text in code.instructions().values())
        return sum(names[name] for name in names if name[0] == "v"), names["global_load_dwordx4"]

    (rounding, loads), (plain, _) = map(vector_instructions, (jnp.bfloat16, jnp.float32))
    assert 0 < rounding - plain <= 5 * 4 * loads
