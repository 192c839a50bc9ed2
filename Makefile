# Each target sets up what it needs in a virtual environment, .venv.

PYTHON ?= python3
VENV ?= .venv
WORKERS ?= $(shell n=$$(nproc); echo $$((n < 4 ? n : 4)))

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
NATIVE := $(shell find ffi -name '*.h' -o -name '*.cc')
PLANNERS := $(shell find ck_jax/_plan ck_jax/_programs ck_jax/_standard.py ffi -name '*.py')
OLDEST_JAX := $(shell sed -n 's/^dependencies = ."jax>=\([0-9.]*\).*/\1/p' pyproject.toml)

has = $(shell $(PYTHON) -c 'import importlib.util as u, sys; \
  print("yes" * all(map(u.find_spec, sys.argv[1:])))' $(1))

# Whether $(PYTHON) has a JAX that is new enough. pip would put a newer one beside an old plugin.
has_jax = $(shell $(PYTHON) -c 'import importlib.metadata as m, re, sys; \
  numbers = lambda text: [*map(int, re.findall(r"\d+", text)[:3])]; \
  print("yes" * any(numbers(d.version) >= numbers(sys.argv[1]) for d in m.distributions(name="jax")))' \
  $(OLDEST_JAX))

.PHONY: run test test-wide test-sanitized test-rocm test-examples lint format dist clean

run: $(VENV)/ck_jax.stamp
	$(BIN)/python -m ck_jax

# The sweeps that `make test` leaves to `make test-wide`: over chips, meshes, rivals and models.
WIDE := tests/codegen tests/cpu/test_cpu_choice.py tests/gemm/test_kernels_amd.py \
  $(patsubst %,tests/transforms/test_%.py,auto_axes auto_traffic collectives random_shardings) \
  tests/grouped/test_experts_on_meshes.py tests/grouped/test_grouped_transforms.py \
  $(patsubst %,tests/attention/test_attention_%.py,chips meshes) \
  tests/cli/test_benchmarks.py tests/cli/test_bug_report.py tests/loss/test_loss_transforms.py \
  tests/fuse/test_model_packages.py tests/fuse/test_fuse_convolutions.py \
  tests/fuse/test_fuse_quantized_models.py \
  tests/fuse/test_fuse_attention.py tests/transforms/test_conv_on_meshes.py
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) -m "not hub and not rocm"

test: $(VENV)/ck_jax.stamp $(VENV)/test.stamp
	$(PYTEST) $(addprefix --ignore=,$(WIDE)) $(ARGS)

test-wide: $(VENV)/ck_jax.stamp $(VENV)/test.stamp
	$(PYTEST) $(WIDE) $(ARGS)

# The tests of each native CPU kernel's accesses and arithmetic, under ASan and UBSan. ASan has
# to be loaded first, and to find the C++ library then. Its report is lost if pytest holds the
# descriptor.
SANITIZED ?= tests/parts tests/rearrange tests/runtime/sanitizer_proof.py \
  tests/conv/test_conv_values.py::test_any_geometry_on_the_cpu_s_kernels \
  $(patsubst %,tests/cpu/test_cpu_%.py,rows vectors) \
  $(patsubst %,tests/elementwise/test_%.py,casts elementwise) \
  $(patsubst %,tests/gemm/test_%.py,cpu_gemm gemm_values integer_results) \
  $(addprefix tests/gemm/test_stacked_weights.py::test_,each_kernel_reads_its_layer \
    an_index_is_clamped_as_a_slice_clamps_it the_matrices_of_a_pair_may_be_any_layers \
    quantized_weights_and_their_scales every_operand_may_be_a_layer_of_a_batch \
    an_epilogue_maps_and_gathers_within_its_layer) \
  $(patsubst %,tests/norm/test_%.py,group_norm norm_backward norm_shapes quantize)
test-sanitized: $(VENV)/ck_jax.stamp $(VENV)/test.stamp
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:malloc_context_size=0:quarantine_size_mb=16 \
	  CXX=$(abspath .ci/sanitized-c++) CK_JAX_BACKEND=kernel JAX_PLATFORMS=cpu \
	  PYTEST_ADDOPTS="-p support.sanitized --capture=sys" \
	  $(BIN)/python -m pytest -n $(WORKERS) -m "not compilers" $(SANITIZED) $(ARGS)

# AMD's JAX plugin on a mock HIP runtime, in a process for each machine, and ROCm 7's LLVM.
ROCM_PYTEST := PYTHONPATH=$(abspath $(VENV))/rocm $(BIN)/python -m pytest -m rocm
test-rocm: $(patsubst %,$(VENV)/%.stamp,ck_jax test rocm)
	set -e; for tests in tests/rocm/test_*.py; do $(ROCM_PYTEST) $$tests $(ARGS); done
	$(ROCM_PYTEST) -n $(WORKERS) tests/codegen $(ARGS)

# Installs PyTorch, and downloads 800 MB of weights from the Hugging Face hub.
test-examples: $(patsubst %,$(VENV)/%.stamp,ck_jax test examples test-examples)
	$(BIN)/python -m pytest -m hub tests/examples $(ARGS)

lint: $(VENV)/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) $(wildcard tests/*/*.cc)

format: $(VENV)/lint.stamp
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE) $(wildcard tests/*/*.cc)

# An sdist, and a wheel built from it, which is tagged for the oldest glibc that can load it.
dist: $(VENV)/dist.stamp
	rm -rf dist
	$(BIN)/python -m build --outdir dist
	PATH=$(abspath $(BIN)):$$PATH auditwheel repair --wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl

clean:
	rm -rf $(VENV) build dist

# If $(PYTHON) has such a JAX, the environment shares its packages, and so its GPU plugin.
# Otherwise it gets the plugin for this machine's GPU.
$(VENV)/jax.stamp:
	$(PYTHON) -m venv $(VENV)
	$(if $(has_jax),$(share_packages),$(PIP) install 'jax$(jax_plugin)')
	touch $@

share_packages = $(PYTHON) -c 'import site; \
  [print(f"import site; site.addsitedir({path!r})") for path in site.getsitepackages()]' \
  > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
jax_version = $$($(BIN)/python -c 'import importlib.metadata as m; print(m.version("jax"))')
# CUDA 13 needs a driver of series 580 or later.
cuda = $(if $(shell grep -E ' 5[0-7][0-9]\.' /proc/driver/nvidia/version),cuda12,cuda13)
jax_plugin = $(if $(wildcard /dev/nvidiactl),[$(cuda)],$(if $(wildcard /dev/kfd),[rocm7-local]))

# With the build's tools at hand, it needs no network.
$(VENV)/ck_jax.stamp: $(VENV)/jax.stamp pyproject.toml ffi/CMakeLists.txt $(NATIVE) $(PLANNERS)
	$(PIP) install --editable . --config-settings=build-dir=$(abspath $(VENV))/build \
	  $(if $(and $(has_jax),$(call has,cuda nanobind scikit_build_core)),--no-build-isolation)
	touch $@

# These stay off the environment's path, where JAX would try to start the plugin in every process.
# They include a JAX, since the newest often has no plugin yet.
$(VENV)/rocm.stamp: $(VENV)/jax.stamp pyproject.toml
	$(PIP) install --upgrade --no-deps --target $(VENV)/rocm 'rocm-llvm-python==7.0.2.*' \
	  $(addsuffix ==$(OLDEST_JAX),jax jaxlib jax-rocm7-plugin jax-rocm7-pjrt)
	touch $@

# The dependencies and one extra, read from pyproject.toml so that nothing is built for them.
# JAX stays as it is, since its plugin would not follow.
EXTRAS := $(patsubst %,$(VENV)/%.stamp,test examples test-examples lint dist)
$(EXTRAS): $(VENV)/%.stamp: $(VENV)/jax.stamp pyproject.toml
	$(BIN)/python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	  print(*p["dependencies"], *p["optional-dependencies"]["$*"], sep="\n")' > $(VENV)/$*.txt
	$(PIP) install --requirement $(VENV)/$*.txt jax==$(jax_version)
	touch $@
