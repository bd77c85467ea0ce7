"""Use the checkout's Python package with the build under test."""

import os

import pytest

from support.processes import BUILD, ROOT

ENV = {"RUMOR_HOME": str(BUILD), "PYTHONPATH": str(ROOT / "worker/python")}


def require() -> None:
    """Call before importing `rumor`. Skips the module where the library cannot be loaded."""
    library = (BUILD / "lib/librumor.so.0").read_bytes()
    if b"libasan" in library or b"libtsan" in library:
        pytest.skip("Python cannot load a sanitized library", allow_module_level=True)
    os.environ["RUMOR_HOME"] = ENV["RUMOR_HOME"]
