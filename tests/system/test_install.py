"""`make install`, and using what it installs from outside the checkout."""

import json
import shlex
from pathlib import Path

import pytest

from support.processes import BUILD, ROOT

if b"san.so" in (BUILD / "lib/librumor.so.0").read_bytes():
    pytest.skip("a sanitizer's build is not for installing", allow_module_level=True)
HAS_CUDA = (BUILD / "lib/librumor-cuda.so").exists()


def install(processes, *variables, expect=0):
    """The build under test, as it is."""
    command = ["make", "--old-file=all", "install", f"BUILD={BUILD}", f"CUDA={int(HAS_CUDA)}"]
    env = {"MAKEFLAGS": "", "DESTDIR": ""}
    return processes.run([*command, *variables], expect=expect, env=env, cwd=ROOT)


@pytest.fixture
def prefix(processes, tmp_path):
    install(processes, f"PREFIX={tmp_path}/my tools")
    return tmp_path / "my tools"


def test_destdir_stages_the_files_of_a_prefix(processes, tmp_path):
    install(processes, f"DESTDIR={tmp_path}/stage", f"PREFIX={tmp_path}/opt")
    assert not (tmp_path / "opt").exists()
    root = Path(f"{tmp_path}/stage{tmp_path}/opt")
    version = processes.run([root / "bin/rumor", "--version"]).stdout.split()[1]
    assert (root / "lib/librumor.so").readlink() == Path("librumor.so.0")
    assert (root / "lib/librumor.so.0").readlink() == Path(f"librumor.so.{version}")
    assert (root / "lib/librumor-cuda.so").exists() == HAS_CUDA
    description = (root / "lib/pkgconfig/rumor.pc").read_text().splitlines()
    assert {f"prefix={tmp_path}/opt", f"Version: {version}"} <= set(description)


def test_a_relative_prefix_is_refused(processes, tmp_path):
    refusal = install(processes, f"DESTDIR={tmp_path}/", "PREFIX=here", expect=2)
    assert "PREFIX must be an absolute path" in refusal.stderr


def test_a_c_program_builds_against_it(processes, prefix):
    env = {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig", "LD_LIBRARY_PATH": prefix / "lib"}
    flags = processes.run(["pkg-config", "--cflags", "--libs", "rumor"], env=env).stdout
    source = prefix / "share/rumor/examples/regression.c"
    processes.run(["cc", "-Wall", "-Werror", source, *shlex.split(flags), "-lm", "-o", "fit"])
    run = [prefix / "bin/rumor", "run", "-n", 2, "--json", "--", "./fit", 300]
    job = json.loads(processes.run(run, env=env).stdout)
    assert (job["state"], job["result"]["steps"]) == ("succeeded", 300)


def test_its_programs_run_the_demo(processes, prefix, tmp_path):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("dataset-fashion-mnist is not installed")
    demo = prefix / "share/rumor/examples/fashion.json"
    run = [prefix / "bin/rumor", "run", demo, "--device", "cpu", "--output", "model", "--json"]
    assert json.loads(processes.run(run, timeout=240).stdout)["result"]["accuracy"] > 0.87
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("major", "runtime", "cublas"), [(12, "cuda_runtime", "cublas"), (13, "cu13", "cu13")]
)
def test_the_build_takes_what_the_system_lacks_from_pip(
    processes, tmp_path, major, runtime, cublas
):
    nvidia = tmp_path / "site/nvidia"

    def write(path, text=""):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    nvcc = write(tmp_path / "toolkit/bin/nvcc", f"#!/bin/sh\necho 'tools, release {major}.8, V'\n")
    nvcc.chmod(0o755)
    for folder, header, library in (
        (runtime, "cuda_runtime_api.h", f"libcudart.so.{major}"),
        (cublas, "cublas_v2.h", f"libcublas.so.{major}"),
        ("an_older_cublas", "cublas_v2.h", "libcublas.so.11"),
        ("nccl", "nccl.h", "libnccl.so.2"),
    ):
        write(nvidia / folder / "include" / header, "#define NCCL_VERSION_CODE 22809\n")
        write(nvidia / folder / "lib" / library)
    write(tmp_path / "system/include/nccl.h", "#define NCCL_VERSION_CODE 21805\n")

    settings = [f"BUILD={tmp_path}/build", f"NVCC={nvcc}", f"SYSTEM_PREFIXES={tmp_path}/system"]
    env = {"MAKEFLAGS": "", "PYTHONPATH": nvidia.parent, "CUDA": 1, "NCCL_HOME": ""}
    plan = processes.run(["make", "--dry-run", "cuda", *settings], env=env, cwd=ROOT).stdout
    for folder in (runtime, cublas, "nccl"):
        assert f"-isystem {nvidia}/{folder}/include" in plan
        assert f"-L{nvidia}/{folder}/lib" in plan
    assert {f"-l:libcudart.so.{major}", f"-l:libcublas.so.{major}"} <= set(plan.split())
    assert "an_older_cublas" not in plan
