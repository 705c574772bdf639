PYTHON ?= python3
# TORCH=2.11.0 puts that release of PyTorch, and its torchvision, into an environment of its own.
VENV := .venv$(if $(TORCH),-torch-$(TORCH))
PACKAGES := $(if $(TORCH),'.[test]' torch==$(TORCH),'.[dev]')
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
CAPTURE_TESTS := test/capture test/api/test_torch_compile*.py test/api/test_messages.py \
    test/api/test_garbage.py test/property/test_capture_programs.py test/runtime/test_storages.py \
    $(foreach name,capture guards layouts torchvision,test/e2e/test_$(name).py)

.PHONY: demo test test-capture lint benchmark

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/lit --succinct --verbose test
	$(BIN)/pytest -q -n auto

# What depends most on the release of PyTorch.
test-capture: $(INSTALLED)
	$(BIN)/pytest -q -n auto $(CAPTURE_TESTS)

# mypy cannot see through an editable install, so it gets the package's layout as links.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	links=$$(mktemp -d) && mkdir $$links/torchloom && \
	ln -s "$(CURDIR)"/api/* $$links/torchloom && \
	for folder in base dialects driver frontend interpreter lowering passes runtime shape_lib tools; do \
	    ln -s "$(CURDIR)/$$folder" $$links/torchloom; done && \
	MYPYPATH=$$links $(BIN)/mypy -p torchloom; status=$$?; rm -r $$links; exit $$status

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/compare.py

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable $(PACKAGES)
	touch $@
