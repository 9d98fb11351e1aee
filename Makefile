PYTHON ?= python3
BIN := .venv/bin
PYTEST ?= -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow test-lowest lint docs signatures bench bench-wide

demo: .venv/base
	mkdir -p .demo
	$(BIN)/ffmcli convert sample_data/train.csv .demo/train.ffm --label late --schema .demo/late.json --refit
	$(BIN)/ffmcli convert sample_data/valid.csv .demo/valid.ffm --schema .demo/late.json
	$(BIN)/ffmcli convert sample_data/test.csv .demo/test.ffm --schema .demo/late.json
	$(BIN)/ffmcli train .demo/train.ffm .demo/late.model -p .demo/valid.ffm
	$(BIN)/ffmcli predict .demo/test.ffm .demo/late.model .demo/predictions.txt
	head -5 .demo/predictions.txt

test: .venv/dev
	$(BIN)/python -m pytest $(PYTEST) -m 'not slow'

test-slow: .venv/dev
	$(BIN)/python -m pytest $(PYTEST) -m slow

# All tests, with the lowest version of each dependency that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv --clear .venv/lowest
	grep -oE '"[a-z-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml \
	  | sed -E 's/^"([a-z-]+).*>=/\1==/' > .venv/lowest/pins.txt
	.venv/lowest/bin/python -m pip install -q -c .venv/lowest/pins.txt -e '.[dev]'
	.venv/lowest/bin/python -m pytest $(PYTEST)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites docs/reference.md from the commands' help.
docs: .venv/dev
	$(BIN)/python tests/reference.py > docs/reference.md

# Records the kernels that typical jobs call, so that a first run can compile them in parallel.
signatures: .venv/dev
	$(BIN)/python tests/signatures.py

# PEERS="--libffm DIR --xlearn DIR" names the directories of their programs, unless they are on PATH.
bench: .venv/dev
	$(BIN)/python -m benchmarks.run $(PEERS)
	$(MAKE) bench-wide

bench-wide: .venv/dev
	$(BIN)/python -m benchmarks.wide $(PEERS)

.venv/base: pyproject.toml ffmcli/__init__.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/dev: .venv/base
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@
