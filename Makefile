# Each target sets up what it needs. Only Rust, a C compiler and Python 3 must be there already.

TOOLS := .tools
PYTHON_SOURCE := bench

.PHONY: bench test loom lint compare

## The main job: all-reduce between two processes, at eight sizes.
bench:
	cargo run --release --locked -p allfold-cli -- bench all-reduce -n 2

## The timed tests of the suite must run alone, hence one test at a time.
test: loom
	cargo test --workspace --locked -- --test-threads=1

loom:
	RUSTFLAGS="--cfg loom" cargo test --locked -p allfold --lib --target-dir target/loom models

lint: $(TOOLS)/installed
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	RUSTFLAGS="--cfg loom" cargo clippy --locked -p allfold --lib --profile test \
		--target-dir target/loom -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --workspace --no-deps --locked
	$(TOOLS)/bin/ruff check
	$(TOOLS)/bin/ruff format --check
	$(TOOLS)/bin/mypy --strict $(PYTHON_SOURCE)

## Installs three MPIs under .peers/, and measures them and allfold. ARGS=--help lists the options.
compare:
	cargo build --release --locked -p allfold-cli
	python3 bench/compare.py $(ARGS)

$(TOOLS)/installed:
	python3 -m venv $(TOOLS)
	$(TOOLS)/bin/pip install --quiet ruff mypy
	touch $@
