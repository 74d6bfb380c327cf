BIN := .venv/bin
# Tests start keyless hundreds of times, and each start would compile it anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-vm lint bench soak fuzz

setup:
	@scripts/setup

demo: setup
	@scripts/with-engine $(BIN)/keyless demo

test: setup
	@scripts/setup-harbor
	@scripts/with-engine $(BIN)/python -m tests.support.toolbox
	scripts/with-engine $(BIN)/pytest -q -n 2 $(ARGS)

test-vm: setup
	tests/vm/make-disk /var/tmp/keyless-vm
	scripts/with-engine $(BIN)/python -m tests.vm.run $(ARGS)

lint:
	@scripts/setup-python
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	scripts/with-engine $(BIN)/python -m benchmarks.bench $(ARGS)

soak: setup
	scripts/with-engine $(BIN)/python -m benchmarks.soak $(ARGS)

fuzz:
	@scripts/setup-python
	$(BIN)/python -m tests.fuzz.run $(or $(ARGS),20)
