PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint benchmark

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/lit --succinct --verbose test
	$(BIN)/pytest -q -n auto

# mypy cannot see through an editable install, so it gets the package's layout as links.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	links=$$(mktemp -d) && mkdir $$links/torchloom && \
	ln -s "$(CURDIR)"/api/*.py $$links/torchloom && \
	for folder in dialects frontend lowering passes runtime shape_lib tools; do \
	    ln -s "$(CURDIR)/$$folder" $$links/torchloom; done && \
	MYPYPATH=$$links $(BIN)/mypy -p torchloom; status=$$?; rm -r $$links; exit $$status

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/compare.py

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
