"""Builds the programs and libraries with make, and puts them inside the package."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

BUILD = Path(os.environ.get("RUMOR_BUILD", "build"))
PRODUCTS = ["bin/rumor", "bin/rumor-worker", "lib/librumor.so.0"]
CUDA_BACKEND = "lib/librumor-cuda.so"


class BuildWithMake(build_py):
    def run(self) -> None:
        super().run()
        missing = subprocess.check_output(["deploy/install-deps", "--list"], text=True).split()
        if missing:
            raise SystemExit(
                f"Rumor needs system packages first: apt-get install {' '.join(missing)}"
            )
        # This Python's `nvidia` packages supply the parts of CUDA that the system lacks.
        settings = [f"BUILD={BUILD}", f"PYTHON={shlex.quote(sys.executable)}"]
        subprocess.run(["make", f"-j{os.cpu_count()}", *settings, "all"], check=True)
        package = Path("worker/python" if self.editable_mode else self.build_lib) / "rumor"
        for product in PRODUCTS + [CUDA_BACKEND] * (BUILD / CUDA_BACKEND).exists():
            (package / product).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(BUILD / product, package / product)
        # `make wheel` adds what makes the wheel portable.
        if cargo := os.environ.get("RUMOR_WHEEL_CARGO"):
            shutil.copytree(cargo, package, dirs_exist_ok=True)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=re.findall(r"^VERSION := (.+)$", Path("Makefile").read_text(), re.MULTILINE)[0],
    cmdclass={"build_py": BuildWithMake, "bdist_wheel": WheelForAnyPython},
    distclass=NativeDistribution,
    options={"build": {"build_base": str(BUILD / "python")}},
)
