import gc
import os
import re
import warnings

import pytest

pytest.register_assert_rewrite("harness")
os.environ["TORCHLOOM_CACHE_BYTES"] = "0"  # The compiler is under test, not the user's cache.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Eager would spin on the other worker's core.

# What `make test` leaves to `make test-slow`: files, or the starts of tests' names.
SLOW = (
    "neighbours/",
    "cuda/test_memory_and_failures.py::test_the_benchmark",
    "cuda/test_ordered_scatters.py::test_any_count",
    "cuda/test_device_command.py",
    "cuda/test_regions_and_gradients.py",
    "cuda/test_schedules.py::test_a_tensor_that",
    "cuda/test_schedules.py::test_no_kernel_spills",
    "cuda/test_schedules.py::test_what_follows",
    "cuda/test_simulated.py",
    "gradients/test_determinism.py",
    "gradients/test_region_gradients.py::test_gradcheck",
    "gradients/test_region_gradients.py::test_pools[align_few_samples_any",
    "gradients/test_region_gradients.py::test_pools[any_size",
    "gradients/test_region_gradients.py::test_pools[bfloat16",
    "gradients/test_region_gradients.py::test_pools[float64",
    "gradients/test_region_gradients.py::test_through",
    "gradients/test_warps.py::test_gradcheck",
    "gradients/test_warps.py::test_grids[warp_any_size",
    "gradients/test_warps.py::test_samples[any_size",
    "gradients/test_warps.py::test_samples[bicubic",
    "gradients/test_warps.py::test_samples[one_",
    "gradients/test_warps.py::test_samples[volume",
    "gradients/test_training.py::test_a_deep",
    "gradients/test_training.py::test_a_library",
    "gradients/test_training.py::test_a_network",
    "gradients/test_training.py::test_a_norm",
    "gradients/test_training.py::test_a_unet",
    "gradients/test_training.py::test_an_expanded",
    "gradients/test_training.py::test_autocast",
    "gradients/test_training.py::test_the_same_bits",
    "accelerate/test_data_loaders.py",
    "accelerate/test_pil_images.py",
    "accelerate/test_pipelines_of_libraries.py",
    "accelerate/test_transform_classes.py",
    "api/test_check.py",
    "api/test_lean_files.py::test_a_library",
    "api/test_lean_files.py::test_forked",
    "api/test_reported_programs.py",
    "api/test_torch_compile.py::test_ops_reach_us_whole",
    "api/test_torch_compile.py::test_pytorch_still_decomposes",
    "api/test_torch_compile.py::test_the_back_end_is_found",
    "api/test_torch_compile_memory.py",
    "api/test_tuning.py",
    "api/test_workers.py",
    "capture/test_assumptions.py",
    "capture/test_branches.py",
    "property/test_branching_programs.py",
    "capture/test_dynamic_numbers.py",
    "capture/test_networks_of_any_size.py",
    "capture/test_surroundings.py",
    "capture/test_what_python_sees.py::test_a_hugging_face",
    "conformance/test_opinfo.py::test_other_samples",
    "conformance/test_opinfo_gradients.py",
    "docs/test_examples.py",
    "e2e/test_counting.py",
    "e2e/test_default_dtype.py",
    "e2e/test_detectors.py",
    "e2e/test_fourier.py",
    "e2e/test_layouts.py",
    "e2e/test_matrices.py",
    "e2e/test_models.py",
    "e2e/test_pillow_resize.py",
    "e2e/test_pixel_work.py",
    "e2e/test_quantized_models.py",
    "e2e/test_ranks.py",
    "e2e/test_rarer_ops.py::test_others",
    "e2e/test_rearranging.py",
    "e2e/test_reductions.py",
    "e2e/test_regions.py::test_a_saved_export",
    "e2e/test_rerolling.py",
    "e2e/test_sorting.py",
    "e2e/test_suppression.py::test_suppression[a",
    "e2e/test_suppression.py::test_suppression[float classes",
    "e2e/test_suppression.py::test_suppression[many",
    "e2e/test_suppression.py::test_an_exported_file",
    "e2e/test_suppression.py::test_memory",
    "e2e/test_suppression.py::test_ties",
    "e2e/test_torchvision.py",
    "gradients/test_filter_gradients.py::test_resizes[antialiased, any",
    "gradients/test_filter_gradients.py::test_resizes[bicubic, any",
    "gradients/test_differentiable_programs.py::test_gradcheck",
    "gradients/test_differentiable_programs.py::test_exported",
    "gradients/test_differentiable_programs.py::test_saved",
    "gradients/test_differentiable_programs.py::test_the_cuda",
    "gradients/test_gradients_within_models.py::test_models[func",
    "gradients/test_gradients_within_models.py::test_models[attention",
    "gradients/test_gradients_within_models.py::test_models[create_graph",
    "property/test_gradient_results.py",
    "gradients/test_layers.py",
    "onnx/test_edge_cases_onnx.py::test_unique",
    "onnx/test_control_onnx.py",
    "onnx/test_detectors_onnx.py",
    "onnx/test_integer_layers.py",
    "onnx/test_networks_onnx.py",
    "onnx/test_quantized_networks_onnx.py",
    "onnx/test_suppression_onnx.py::test_any_sizes_thresholds_and_limits",
    "onnx/test_suppression_onnx.py::test_optional_inputs",
    "property/test_graphs.py",
    "tools/test_run_json.py::test_a_folder",
)


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cuda", "grid", "emulated", "simulated", "guarded", "plain"),
        help="see test/devices.py",
    )
    parser.addoption("--all", action="store_true", help="run all samples, not a seeded few")
    parser.addoption("--part", default="1/1", metavar="K/N", help="with --all, the Kth part of N")


def pytest_configure(config):
    import devices

    devices.chosen = config.getoption("device")
    if devices.chosen == "simulated":
        import simulation

        simulation.start()
    if devices.chosen == "cuda":
        import torch

        torch.backends.cudnn.allow_tf32 = False  # The reference is float32 on the CPU.


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    import torch

    # Eager is the reference, and some releases of it lack these.
    lacking = {
        "lanczos": not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"),
        "torchscript|traced": not hasattr(torch.jit, "trace"),
    }
    for item in items:
        if item.nodeid.removeprefix("test/").startswith(SLOW):
            item.add_marker(pytest.mark.slow)
        is_table = hasattr(getattr(item, "function", None), "cases")
        is_sampled = re.search(
            "test_opinfo.*::test_(samples|gradients)_agree_with_eager", item.nodeid
        )
        needs_one = any(
            x.kwargs.get("reason") == "needs a GPU" for x in item.iter_markers("skipif")
        )
        if is_table or is_sampled or needs_one or "gpu" in item.fixturenames:
            item.add_marker(pytest.mark.device)
        if any(lacks and re.search(words, item.nodeid) for words, lacks in lacking.items()):
            item.add_marker(pytest.mark.skip(reason=f"not in PyTorch {torch.__version__}"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all that the test modules imported.


@pytest.fixture
def gpu():
    """For a test of tensors on "cuda". `test_simulated.py` runs those without a device."""
    import devices

    if devices.chosen not in ("cuda", "simulated"):
        pytest.skip("needs --device cuda or --device simulated")


@pytest.fixture
def cudnn(gpu):
    """Traces choose cuDNN's ops, as on any device. It must not round to TF32."""
    import torch

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def calls(monkeypatch):
    """The programs that a fresh `torch.compile` calls. An unexpected fall back to eager fails."""
    import torch

    from torchloom.program import Program

    torch.compiler.reset()
    torch.manual_seed(0)
    called, call = [], Program.__call__

    def counted(self, *args):
        result = call(self, *args)
        called.append(self)
        return result

    monkeypatch.setattr(Program, "__call__", counted)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchloom")
        yield called
