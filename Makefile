PYTHON ?= python3
# TORCH=2.11.0 puts that release of PyTorch, and its torchvision, into an environment of its own.
VENV := .venv$(if $(TORCH),-torch-$(TORCH))
PACKAGES := $(if $(TORCH),'.[test]' torch==$(TORCH),'.[dev]')
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
LINKS := $(VENV)/layout
FOLDERS := base dialects driver frontend interpreter lowering passes runtime shape_lib tools
CAPTURE_TESTS := test/capture --ignore test/capture/test_networks_of_any_size.py \
    test/api/test_torch_compile*.py test/api/test_messages.py \
    test/api/test_garbage.py test/property/test_capture_programs.py test/runtime/test_storages.py \
    $(foreach name,accelerated_gradients captured_gradients gradients_within_models,test/gradients/test_$(name).py) \
    $(foreach name,callables escapes rules,test/accelerate/test_$(name).py) \
    $(foreach name,capture guards layouts torchvision,test/e2e/test_$(name).py)

QUICK_TESTS := test/api/test_structure.py test/api/test_calls.py test/shape_lib test/tools/test_opt.py \
    $(foreach name,shape_rules convolution pool_results,test/property/test_$(name).py) \
    test/e2e/test_resize.py::test_filtered test/e2e/test_fusion.py test/e2e/test_guards.py

.PHONY: demo quick test test-slow test-capture lint benchmark device

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

quick: lint
	$(BIN)/lit --succinct --verbose test
	$(BIN)/pytest -q -n auto $(QUICK_TESTS)

test: $(INSTALLED)
	$(BIN)/lit --succinct --verbose test
	$(BIN)/pytest -q -n auto -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n auto -m slow

# What depends most on the release of PyTorch.
test-capture: $(INSTALLED)
	$(BIN)/pytest -q -n auto --device plain $(CAPTURE_TESTS)

# mypy cannot see through an editable install, so it gets the package's layout as links.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(LINKS) && mkdir -p $(LINKS)/torchloom
	ln -s "$(CURDIR)"/api/* $(foreach folder,$(FOLDERS),"$(CURDIR)/$(folder)") $(LINKS)/torchloom
	MYPYPATH=$(LINKS) $(BIN)/mypy -p torchloom

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/compare.py

# The tests and the benchmark on an NVIDIA GPU, within ten minutes.
device: $(INSTALLED)
	$(BIN)/python benchmarks/device.py

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable $(PACKAGES)
	touch $@
