"""Python imports this at startup, which installs the fakes in every subprocess of a test."""

import os
import sys

for name in os.environ.get("BLOCKED_MODULES", "").split():
    sys.modules[name] = None  # importing it now raises ModuleNotFoundError

import fake_gpu  # noqa: E402, F401
