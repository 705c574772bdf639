import os

import pytest

pytest.register_assert_rewrite("harness")
os.environ["TORCHLOOM_CACHE_BYTES"] = "0"  # The compiler is under test, not the user's cache.
