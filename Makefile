BIN := .venv/bin

.PHONY: setup demo test lint

setup:
	@scripts/setup

demo: setup
	@scripts/with-engine $(BIN)/keyless demo

test: setup
	@scripts/with-engine $(BIN)/python -m tests.support.toolbox
	scripts/with-engine $(BIN)/pytest -q -n 2 $(ARGS)

lint:
	@scripts/setup-python
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
