"""Runs the RUN lines of each .mlir file, with the tools that are beside the running Python."""

import atexit
import os
import shutil
import sysconfig
import tempfile

import lit.formats

config = globals()["config"]  # lit provides it.
config.name = "torchloom"
config.test_format = lit.formats.ShTest()  # Its shell has `not` built in.
config.suffixes = [".mlir"]
config.excludes = ["inputs"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = tempfile.mkdtemp(prefix="torchloom-lit-")
atexit.register(shutil.rmtree, config.test_exec_root, ignore_errors=True)

config.environment["PATH"] = os.pathsep.join(
    [sysconfig.get_path("scripts"), config.environment["PATH"]]
)
config.substitutions.append((r"\bFileCheck\b", "filecheck"))
