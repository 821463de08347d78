# Each target sets up what it needs. Only Rust, gcc, g++ and Python 3.11 must be there already.
# Tests across hosts also need root, iproute2 and nftables, and are skipped without them.

TORCH := 2.16
VENV := .venvs/torch-$(TORCH)
BIN := $(VENV)/bin
KERNELS := crates/allfold-kernels/cuda
DOUBLE := target/cuda-double
AS_JSON := --message-format=json-render-diagnostics
# The path of a test binary, from cargo's messages in the shell variable `built`.
executable = $$(printf '%s\n' "$$built" | sed -n 's|.*"executable":"\([^"]*/$(1)-[^"/]*\)".*|\1|p')

.PHONY: bench test test-rust test-python test-launchers build-tests build-rust-tests loom wheel
.PHONY: run-training-tests run-exit-tests run-other-python-tests run-torch-suite
.PHONY: lint lint-rust lint-python compare compare-python compare-hosts release performance
.PHONY: kernels check-kernels cuda-double test-cuda
.PHONY: gpu-bundle gpu-bundle-tests gpu-bundle-wheel gpu-test

## The main job: all-reduce between two processes, at eight sizes.
bench:
	cargo run --release --locked -p allfold-cli -- bench all-reduce -n 2

test: check-kernels test-rust test-cuda test-python

# One test at a time, since some of them measure how soon a fault is named. Then some run again
# across hosts, less one whose time-out of zero is too short to ask another host.
test-rust: loom
	cargo test --workspace --exclude allfold-py --locked -- --test-threads=1
	TEST_HOSTS=2 cargo test --workspace --exclude allfold-py --locked --test processes -- \
		--test-threads=1 aborts:: forks:: late:: mismatch:: progress::
	ALLFOLD_LINK=tcp cargo test --workspace --exclude allfold-py --locked --test threads -- \
		--test-threads=1 --skip hosts:: --skip values:: --skip half_floats:: \
		--skip a_wait_that_runs_out_names

## The CUDA tests, on the driver's double. Without a driver, `cargo test` skips them.
test-cuda: cuda-double
	LD_LIBRARY_PATH=$(abspath $(DOUBLE)) TEST_REQUIRE_CUDA=1 \
		cargo test --workspace --exclude allfold-py --locked --test cuda

## Builds all that the tests need. With -j, the parts run side by side.
build-tests: build-rust-tests wheel cuda-double loom check-kernels

build-rust-tests:
	cargo test --workspace --exclude allfold-py --locked --no-run

# The flag goes to our crate alone, so that its dependencies are not built a second time.
loom:
	built=$$(cargo rustc --locked -p allfold --lib --profile test $(AS_JSON) -- --cfg loom) && \
	"$(call executable,allfold)" models

## `make test-python TORCH=2.11` runs the same wheel on another torch.
test-python: wheel cuda-double
	$(MAKE) --jobs=4 --output-sync --no-print-directory \
		run-training-tests run-torch-suite run-other-python-tests run-exit-tests

# None of these four asserts on a delay.
run-training-tests:
	$(BIN)/pytest -q -ra tests/training --ignore=tests/training/test_exit.py

run-exit-tests:
	$(BIN)/pytest -q -ra tests/training/test_exit.py

run-other-python-tests:
	$(BIN)/pytest -q -ra tests --ignore=tests/training -m "not extra_launcher"

run-torch-suite:
	$(BIN)/python tests/torch_suite.py allfold
	ALLFOLD_LINK=tcp $(BIN)/python tests/torch_suite.py allfold

## torchrun and mpirun again, and Ray and Slurm. Debian has slurmctld, slurmd and slurm-client.
test-launchers: wheel
	$(BIN)/pip install --quiet ray
	$(BIN)/pytest -q -ra tests/hosts

## Builds the wheel into target/wheels, and installs it beside torch.
wheel: $(VENV)/installed
	rm -rf target/wheels
	$(BIN)/maturin build --release --locked --interpreter $(BIN)/python --out target/wheels
	$(BIN)/pip install --quiet --no-deps --force-reinstall target/wheels/*.whl

## Compiles the CUDA kernels to the PTX that is committed beside them.
kernels: .venvs/kernels/installed
	.venvs/kernels/bin/python $(KERNELS)/build.py write

## Fails if that PTX is stale, or doesn't compile for one of sm_75 to sm_90.
check-kernels: .venvs/kernels/installed
	.venvs/kernels/bin/python $(KERNELS)/build.py check

## The test double of NVIDIA's driver. Tests find it through LD_LIBRARY_PATH.
cuda-double: $(DOUBLE)/libcuda.so

$(DOUBLE)/libcuda.so: $(patsubst tests/cuda_double/%.cpp,$(DOUBLE)/%.o,$(wildcard tests/cuda_double/*.cpp))
	$(CXX) -shared -pthread -Wl,-soname,libcuda.so.1,-z,nodelete,-z,defs $^ -o $@
	ln -sf libcuda.so $@.1

# Only the kernels and the copies repay optimising. They must round each step, as on a GPU.
# Given FMA instructions, GCC 12 fuses complex products even so: hence no -march=native.
$(DOUBLE)/launch.o $(DOUBLE)/memory.o: CXXFLAGS += -O2 -ffp-contract=off -fopenmp-simd \
	$(if $(filter x86_64,$(shell uname -m)),-mavx2 -mf16c)
$(DOUBLE)/%.o: tests/cuda_double/%.cpp $(wildcard tests/cuda_double/*.h $(KERNELS)/*h)
	@mkdir -p $(DOUBLE)
	$(CXX) -std=c++20 -Wall -Wextra -Werror -Wno-unknown-pragmas -fPIC -fvisibility=hidden \
		-I $(KERNELS) $(CXXFLAGS) -c $< -o $@

## Builds all that gpu-test needs into gpu-bundle/. It shares its builds with `make test`.
gpu-bundle:
	rm -rf gpu-bundle && mkdir gpu-bundle
	$(MAKE) --jobs=2 --no-print-directory gpu-bundle-tests gpu-bundle-wheel
	du -sh gpu-bundle && test $$(du -sk gpu-bundle | cut -f1) -lt $$((50 * 1024))

gpu-bundle-tests:
	built=$$(cargo test --workspace --exclude allfold-py --locked --test cuda --no-run $(AS_JSON)) && \
	strip -o gpu-bundle/cuda-tests "$(call executable,cuda)"

gpu-bundle-wheel: $(VENV)/installed
	$(BIN)/maturin build --release --locked --interpreter $(BIN)/python --out gpu-bundle

## Needs a GPU, gpu-bundle/, compute-sanitizer, and a python3 with torch and pytest, but no Rust
## and no network. ARGS=--help lists options.
gpu-test:
	python3 tests/gpu/run.py $(ARGS)

lint: lint-rust lint-python

lint-rust:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy --locked -p allfold --lib --profile test -- --cfg loom -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --no-deps --locked -p allfold

lint-python: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --ignore-missing-imports python/allfold bench examples $(KERNELS) \
		crates/allfold-cli/src/bench/cuda/rival.py tests/gpu/run.py tests/gpu/runner

## These install three MPIs under .peers/, and measure them, Gloo and allfold. They need iproute2,
## and compare-hosts also root. ARGS=--help lists options.
compare: release $(VENV)/installed
	$(BIN)/python bench/compare.py $(ARGS)

compare-python: wheel
	$(BIN)/python bench/compare.py --suite python $(ARGS)

compare-hosts: release wheel
	$(BIN)/python bench/compare.py --suite hosts $(ARGS)

## Writes docs/performance.md, its tables and its plots from bench/results/.
performance: .venvs/plots/installed
	.venvs/plots/bin/python bench/publish.py

release:
	cargo build --release --locked -p allfold-cli

$(VENV)/installed: requirements-dev.txt
	python3 -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_OPTIONS) 'torch==$(TORCH).*' -r requirements-dev.txt
	touch $@

.venvs/kernels/installed: $(KERNELS)/requirements.txt
	python3 -m venv .venvs/kernels
	.venvs/kernels/bin/pip install --quiet -r $<
	touch $@

.venvs/plots/installed: bench/requirements-plots.txt
	python3 -m venv .venvs/plots
	.venvs/plots/bin/pip install --quiet -r $<
	touch $@
