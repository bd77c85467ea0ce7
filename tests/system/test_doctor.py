"""Finding the GPU and its libraries: `rumor doctor`, and workers beside a GPU they cannot use."""

import json
import os
import re
import shutil
import sys

import pytest

from support import binding
from support.processes import BUILD, RUMOR, WORKER

STANDIN = BUILD / "tests/standin/librumor-cuda.so"
FAKES = BUILD / "tests/gpu"
# Whatever this machine has, it now has one GPU, and no backend.
UNUSABLE_GPU = {
    "LD_LIBRARY_PATH": FAKES,
    "CUDA_VISIBLE_DEVICES": "0",
    "RUMOR_CUDA_LIBRARY": "/absent/librumor-cuda.so",
}
NEEDED = "libcudart.so.99"


@pytest.fixture
def doctor(processes):
    def examine(env, expect=0, program=RUMOR):
        return json.loads(processes.run([program, "doctor", "--json"], expect, env=env).stdout)

    return examine


def copy_programs(folder):
    """Into a place that has no backend."""
    (folder / "bin").mkdir(parents=True)
    for program in (RUMOR, WORKER):
        shutil.copy(program, folder / "bin")
    return folder / "bin/rumor"


def test_it_lists_the_gpus_and_checks_the_kernels_of_each(doctor, rumor):
    env = {"RUMOR_CUDA_LIBRARY": STANDIN, "RUMOR_STANDIN_GPUS": 2, "CUDA_VISIBLE_DEVICES": "0,1"}
    env["RUMOR_SIMD"] = "portable"
    found = doctor(env)
    assert (found["simd"], found["problems"], found["whyNoGpu"]) == ("portable", [], None)
    assert (found["backend"]["path"], found["cuda"]["version"]) == (str(STANDIN.resolve()), "13.0")
    assert found["nccl"]["version"].startswith("2.")
    assert len({gpu["uuid"] for gpu in found["gpus"]}) == 2
    assert [
        (check["device"], check["kernels"]) for check in found["checks"] if check["passed"]
    ] == [
        (device, kernels)
        for device in ("cpu", "cuda:0", "cuda:1")
        for kernels in ("optimizer", "model")
    ]
    text = rumor("doctor", env=env).stdout
    assert found["gpus"][1]["uuid"] in text
    assert "The model's kernels on cuda:1 agree with the CPU's" in text


def test_wrong_kernels_are_a_problem(doctor):
    found = doctor({"RUMOR_CUDA_LIBRARY": FAKES / "libwrong-kernels.so"}, expect=1)
    (problem,) = found["problems"]
    assert problem.startswith("the optimizer on cuda:0")
    assert "differ in the weights" in problem


def test_a_wrong_simd_is_a_problem(rumor):
    assert "RUMOR_SIMD must be" in rumor("doctor", env={"RUMOR_SIMD": "mmx"}, expect=1).stdout


def test_the_driver_names_the_whole_gpu_of_a_slice(doctor):
    (gpu,) = doctor(UNUSABLE_GPU | {"RUMOR_CUDA_LIBRARY": STANDIN})["gpus"]
    assert gpu["uuid"] == "GPU-abababab-abab-abab-abab-abababababab"


def test_a_gpu_without_a_backend_is_a_problem(doctor, tmp_path):
    env = UNUSABLE_GPU | {"RUMOR_CUDA_LIBRARY": ""}
    found = doctor(env, expect=1, program=copy_programs(tmp_path))
    assert (found["driver"]["cuda"], found["backend"]) == ("12.8", None)
    assert [gpu["name"] for gpu in found["gpus"]] == ["Fake GPU 0"]
    assert "was not built; install nvcc and NCCL" in found["whyNoGpu"]


@pytest.mark.parametrize(
    ("error", "visible", "has_gpu"),
    [
        (803, "0", True),
        (803, "GPU-ab", True),
        (803, "", False),
        (803, "-1", False),
        (100, "0", False),
        (34, "0", False),
    ],
)
def test_a_driver_that_does_not_start(doctor, error, visible, has_gpu):
    env = UNUSABLE_GPU | {"RUMOR_FAKE_DRIVER_ERROR": error, "CUDA_VISIBLE_DEVICES": visible}
    found = doctor(env, expect=int(has_gpu))
    assert ("driver does not start: a fake error (error 803)" in found["whyNoGpu"]) == has_gpu


def test_a_run_beside_an_unusable_gpu_fails_with_the_cause(rumor, small_job, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(small_job(device="auto")))
    run = rumor("run", "job.json", env=UNUSABLE_GPU, expect=1)
    said = run.stdout + run.stderr
    assert "this machine has a GPU, but the CUDA backend cannot be loaded: /absent/" in said
    assert "check RUMOR_CUDA_LIBRARY. To train on the CPU instead, say --device cpu" in said
    assert "Device: cpu" not in said

    for flags, env in ((["--device", "cpu"], {}), ([], {"CUDA_VISIBLE_DEVICES": ""})):
        run = rumor("run", "job.json", "--json", *flags, env=UNUSABLE_GPU | env)
        assert json.loads(run.stdout)["backend"] == "cpu"


def test_a_refused_worker_leaves_the_job_as_it_was(processes, coordinator, small_job):
    coordinator.create(small_job(workers=1, device="auto"))
    worker = [WORKER, "--coordinator", coordinator.url, "--job", "small"]
    assert "this machine has a GPU" in processes.run(worker, 2, env=UNUSABLE_GPU).stderr
    assert not coordinator.job("small").get("backend")
    assert not coordinator.workers("small")

    processes.run([*worker, "--device", "cpu"], env=UNUSABLE_GPU)
    assert coordinator.job("small")["backend"] == "cpu"


@pytest.fixture
def link(processes):
    def empty_library(path, *flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        processes.run(["cc", "-shared", "-o", path, "-x", "c", os.devnull, "-x", "none", *flags])
        return path

    return empty_library


@pytest.fixture
def needy_backend(link, tmp_path):
    """The stand-in behind a library that needs NEEDED, and a function that installs that."""

    def install(folder):
        return link(folder / NEEDED, f"-Wl,-soname,{NEEDED}")

    folder = f"-Wl,-rpath,{STANDIN.parent}"
    needs = ["-Wl,--no-as-needed", install(tmp_path / "unknown"), STANDIN, folder]
    return {"RUMOR_CUDA_LIBRARY": link(tmp_path / "needy.so", *needs)}, install


@pytest.mark.parametrize(
    ("variable", "value", "folder"),
    [
        ("PYTHONPATH", "site [1]", "site [1]/nvidia/cu13/lib"),
        ("PATH", "venv/bin", "venv/lib/python3.12/site-packages/nvidia/cuda_runtime/lib"),
        ("PATH", "local/bin", "local/lib/python3.10/dist-packages/nvidia/cu13/lib"),
        ("HOME", "me", "me/.local/lib/python3.13/site-packages/nvidia/cu13/lib"),
    ],
)
def test_libraries_come_from_pips_packages(
    doctor, needy_backend, tmp_path, variable, value, folder
):
    env, install = needy_backend
    (tmp_path / value).mkdir(parents=True)
    install(tmp_path / folder)
    assert f"needs {NEEDED}, which was not found" in doctor(env | {variable: value})["whyNoGpu"]
    assert doctor(env | {variable: f"/absent::{tmp_path / value}"})["gpus"]


def test_a_wheel_finds_the_packages_beside_it(doctor, needy_backend, tmp_path):
    env, install = needy_backend
    install(tmp_path / "site/nvidia/cu13/lib")
    assert doctor(env, program=copy_programs(tmp_path / "site/rumor"))["gpus"]


def test_in_python_a_copy_that_is_loaded_wins(processes, needy_backend, tmp_path):
    binding.require()
    env, install = needy_backend
    (tmp_path / "site/rumor/lib").mkdir(parents=True)
    library = shutil.copy(BUILD / "lib/librumor.so.0", tmp_path / "site/rumor/lib")
    packaged, own = install(tmp_path / "site/nvidia/cu13/lib"), install(tmp_path / "own")
    script = """if True:
        import ctypes, sys
        from rumor import _abi
        [ctypes.CDLL(path) for path in sys.argv[1:]]
        options = _abi.WorkerOptions(rank=-1, device=b"cuda:99", coordinator=b"-", job=b"-")
        try:
            _abi.call("worker_open", ctypes.byref(options), ctypes.byref(ctypes.c_void_p()))
        except _abi.Error as error:
            print(error, open("/proc/self/maps").read())
    """
    env |= binding.ENV | {"RUMOR_HOME": os.path.dirname(os.path.dirname(library))}
    for loaded, used, unused in (([], packaged, own), ([own], own, packaged)):
        printed = processes.run([sys.executable, "-c", script, *loaded], env=env).stdout
        assert "the last GPU here" in printed
        assert str(used) in printed
        assert str(unused) not in printed


def test_the_portable_wheel_takes_the_backend_that_suits(processes, doctor, link, tmp_path):
    rumor = copy_programs(tmp_path / "site/rumor")
    for major in (12, 13):
        # No machine has a library of this name, as some have CUDA's runtime.
        name = f"libneeded.so.{major}"
        needed = link(tmp_path / f"cu{major}/nvidia/any/lib/{name}", f"-Wl,-soname,{name}")
        needs = ["-Wl,--no-as-needed", needed, STANDIN, f"-Wl,-rpath,{STANDIN.parent}"]
        link(tmp_path / f"site/rumor/lib/librumor-cuda-{major}.so", *needs)
    loaded_13 = link(tmp_path / "libcudart.so.13", "-Wl,-soname,libcudart.so.13")

    def loads(*installed, **env):
        env |= UNUSABLE_GPU | {"RUMOR_CUDA_LIBRARY": "", "LD_DEBUG": "files"}
        env["PYTHONPATH"] = ":".join(str(tmp_path / f"cu{major}") for major in installed)
        said = processes.run([rumor, "doctor"], env=env).stderr
        return re.findall(r"calling init: .*/librumor-cuda-(\d+)\.so", said)

    # The driver runs CUDA 12.8.
    assert loads(13, 12) == ["12"]
    assert loads(13) == ["13"]
    assert loads(13, 12, LD_PRELOAD=loaded_13) == ["13"]
    found = doctor(UNUSABLE_GPU | {"RUMOR_CUDA_LIBRARY": ""}, expect=1, program=rumor)
    assert "needs libneeded.so.12, which was not found" in found["whyNoGpu"]
