import io
import re
import sys
import threading

from torchloom.base import progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_step = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        written = super().write(text)
        if "fusing" in text:
            self.has_step.set()
        return written


def test_a_long_compile_names_its_step_and_cleans_up(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with progress.progress() as announce:
        announce("fusing")
        assert terminal.has_step.wait(60)
    assert re.search(r"\rtorchloom: step 1, fusing \(\d+ s\) *\r +\r$", terminal.getvalue())


def test_a_short_compile_shows_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 3600)
    with progress.progress() as announce:
        announce("fusing")
    assert terminal.getvalue() == ""


def test_a_compile_needs_no_tqdm(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with progress.progress() as announce:
        announce("fusing")
    assert terminal.getvalue() == ""
