"""Rumor's tests on a GPU, in order of value. A failure does not stop the next stage."""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any

from gpu import outcomes, runner
from gpu.attempt import Attempt, Failed, Skipped, TimedOut
from gpu.runner import Stage
from support.processes import ROOT

BUILD = ROOT / "build"
RUMOR = BUILD / "bin/rumor"
# A whole run ends within ten minutes. The last stage gets what the others leave.
TOTAL_SECONDS = 570
WORKERS = 4
DEMO_ACCURACY = 0.875
GPT_STEPS = 300
GPT_LOSS = 2.2
NO_GPU_RESULT = (
    "**THIS IS NO GPU RESULT.** The CUDA kernels ran on the host's processor (--host), and no "
    "time here says anything about a GPU."
)


def package_folders(name: str) -> list[Path]:
    """Found without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or []]


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "none"


def demo_job() -> Path:
    """Its data's paths are made absolute, since tests also send it straight to a coordinator."""
    path = ROOT / "examples/fashion.json"
    job = json.loads(path.read_text("utf-8"))
    for files in (job["data"]["train"], job["data"]["test"]):
        for key, file in files.items():
            files[key] = str(ROOT / "examples/data" / Path(file).name)
    path.write_text(json.dumps(job, indent=2), "utf-8")
    return path


class Machine:
    """The stages' work, on a GPU or with `on_host` on the host's kernels."""

    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host
        self.why_no_gpu: str | None = None

    def environment(self) -> dict[str, str]:
        def joined(*folders: object) -> str:
            return os.pathsep.join(str(folder) for folder in folders if folder)

        code = [ROOT / name for name in ("python", "tests", "tests/bench", "examples")]
        nccl = [folder / "nccl/lib" for folder in package_folders("nvidia")]
        backend = "tests/standin" if self.on_host else "lib"
        return {
            "RUMOR_BUILD": str(BUILD),
            "RUMOR_HOME": str(BUILD),
            "RUMOR_TEST_DEVICE": "cuda",
            "RUMOR_CUDA_LIBRARY": str(BUILD / backend / "librumor-cuda.so"),
            # So that workers find this Python's CUDA, should the system have none.
            "PATH": joined(Path(sys.executable).parent, os.environ.get("PATH", os.defpath)),
            "LD_LIBRARY_PATH": joined(os.environ.get("LD_LIBRARY_PATH"), *nccl),
            "PYTHONPATH": joined(ROOT / "worker/python", *code, os.environ.get("PYTHONPATH")),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    def need_gpu(self) -> None:
        if self.why_no_gpu:
            raise Skipped("no GPU can be used")

    def need_torch(self) -> None:
        self.need_gpu()
        folders = package_folders("torch")
        if not folders:
            raise Skipped(f"{sys.executable} has no PyTorch")
        if not self.on_host and not (folders[0] / "lib/libtorch_cuda.so").exists():
            raise Skipped(f"the PyTorch of {sys.executable} was built without CUDA")

    def end_rehearsal(self, attempt: Attempt) -> None:
        if self.on_host:
            attempt.figures.clear()
            raise Skipped("PyTorch needs a real GPU; a rehearsal on the CPU went through")

    def doctor(self, attempt: Attempt) -> None:
        attempt.figures += [
            f"- {platform.platform()}, {len(os.sched_getaffinity(0))} cores",
            f"- Python {platform.python_version()} ({sys.executable}), "
            f"PyTorch {version_of('torch')}, NumPy {version_of('numpy')}",
        ]
        try:
            attempt.run([RUMOR, "doctor", "--json"])
        except Failed:
            if not attempt.last.stdout.rstrip().endswith("}"):
                raise
        found = json.loads(attempt.last.stdout)
        for key, value in found.items():
            for item in value if isinstance(value, list) else [value]:
                attempt.figures.append(f"- {key}: `{json.dumps(item)}`")
        self.why_no_gpu = found["whyNoGpu"]
        if problems := [self.why_no_gpu] if self.why_no_gpu else found["problems"]:
            raise Failed("; ".join(problems))

    def contract(self, attempt: Attempt) -> None:
        """One at a time, since a kernel that waits for a peer slows every process on its GPU."""
        self.need_gpu()
        programs = sorted(BUILD.glob("tests/unit/*/*"), key=lambda p: (p.parent.name == "link", p))
        failures = []
        for program in programs:
            start, note = time.monotonic(), ""
            try:
                # One that hangs leaves time for the others.
                attempt.run([program], share=1 if program == programs[-1] else 1 / 2)
            except Failed as failure:
                failures.append(failure)
                note = f"; {failure}"
            printed = attempt.last.stdout + attempt.last.stderr
            passed, failed, skipped = (
                len(set(re.findall(rf"^\[ *{word} *\] ([a-z].*)$", printed, re.MULTILINE)))
                for word in ("OK", "FAILED", "SKIPPED")
            )
            if not note and not passed:
                failures.append(Failed(f"no test of {program.name} passed"))
            attempt.figures.append(
                f"- {program.parent.name}/{program.name}: {passed} passed, {failed} failed, "
                f"{skipped} skipped in {time.monotonic() - start:.1f} s{note}"
            )
        if failures:
            kind = TimedOut if all(isinstance(one, TimedOut) for one in failures) else Failed
            raise kind("; ".join(map(str, failures)))

    def train(self, attempt: Attempt, device: str, *arguments: object) -> dict[str, Any]:
        flags = ["--json", "--device", device, "--output", attempt.folder / "output"]
        job = json.loads(attempt.run([RUMOR, "run", *flags, *arguments]).stdout)
        attempt.figures.append(
            f"- {job['result']['steps']} steps on {job['spec']['workers']} workers, on "
            f"{job['backend']}, in {job['epoch']} epoch(s)"
        )
        result: dict[str, Any] = job["result"]
        return result

    def train_without_loss(self, attempt: Attempt, device: str, *rest: object) -> dict[str, Any]:
        """A job that goes on without some of its workers would hide their failure."""
        return self.train(attempt, device, "--min-workers", WORKERS, "--max-restarts", 0, *rest)

    def judge_accuracy(self, attempt: Attempt, result: dict[str, Any]) -> None:
        accuracy = result["accuracy"]
        figure = f"Accuracy {accuracy:.4f}, at least {DEMO_ACCURACY}"
        attempt.judge(figure, accuracy >= DEMO_ACCURACY)

    def demo(self, attempt: Attempt) -> None:
        self.need_gpu()
        self.judge_accuracy(attempt, self.train_without_loss(attempt, "cuda", demo_job()))

    def staged(self, attempt: Attempt) -> None:
        self.need_gpu()
        result = self.train_without_loss(attempt, "cuda", demo_job(), "--routes", "tls")
        self.judge_accuracy(attempt, result)

    def kill(self, attempt: Attempt) -> None:
        self.need_gpu()
        result = self.train(attempt, "cuda", demo_job(), "--kill-one")
        self.judge_accuracy(attempt, result)
        log = attempt.last.stderr
        _, killed, after = log.partition("Killing worker")
        attempt.figures += [f"- `{line}`" for line in after.splitlines() if line.startswith("[")]
        if not killed:
            raise Failed("the job ended before a worker was killed")
        if (restarts := len(re.findall(r"; restart \d+ of", log))) != 1:
            raise Failed(f"{restarts} workers were restarted, and one was killed")

    def gpt(self, attempt: Attempt) -> None:
        self.need_torch()
        script = [sys.executable, ROOT / "examples/gpt.py", "--steps", GPT_STEPS]
        device = "cpu" if self.on_host else "cuda"
        loss = self.train_without_loss(attempt, device, "-n", WORKERS, "--", *script)["loss"]
        attempt.judge(f"Validation loss {loss:.3f}, at most {GPT_LOSS}", loss <= GPT_LOSS)
        if not attempt.missed_target:
            self.end_rehearsal(attempt)

    def measure(self, attempt: Attempt, what: str) -> str:
        self.need_torch()
        flags = ["--rehearse"] * self.on_host
        try:
            attempt.run([sys.executable, "-m", "gpu.measure", what, attempt.seconds_left, *flags])
        finally:
            attempt.figures.append(attempt.last.stdout.strip())
        self.end_rehearsal(attempt)
        attempt.missed_target = "MISSED" in attempt.last.stdout
        return attempt.last.stdout

    def fused(self, attempt: Attempt) -> None:
        self.measure(attempt, "fused")

    def ranks(self, attempt: Attempt) -> None:
        if not re.search(r": (met|MISSED)", self.measure(attempt, "ranks")):
            raise Failed("fairscale did not run, so the target is not judged")

    def codecs(self, attempt: Attempt) -> None:
        self.measure(attempt, "codecs")

    def large(self, attempt: Attempt) -> None:
        self.need_gpu()
        if self.on_host:
            raise Skipped("the host's kernels are too slow for it")
        printed = attempt.run([BUILD / "tests/system/large_optimizer"]).stdout
        attempt.figures.append(f"- {printed.strip()}")

    def rest(self, attempt: Attempt) -> None:
        self.need_gpu()
        if not package_folders("numpy"):
            raise Skipped(f"{sys.executable} has no NumPy")
        demo_job()
        # The other files may import packages that this machine lacks.
        texts = {path: path.read_text("utf-8") for path in ROOT.glob("tests/system/test_*.py")}
        files = sorted(path for path, text in texts.items() if "mark.gpu" in text)
        if self.on_host:
            with_torch = [path for path in files if 'importorskip("torch")' in texts[path]]
            files = [path for path in files if path not in with_torch]
            names = ", ".join(path.name for path in with_torch)
            attempt.figures.append(f"- Left out, since PyTorch needs a real GPU: {names}")
        at_once = min(max(len(os.sched_getaffinity(0)) // WORKERS, 1), 4)
        flags = ["-p", "pytest_timeout", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
        flags += ["-p", "gpu.outcomes", "-q", "--tb=short", "-m", "gpu"]
        command = [sys.executable, "-m", "pytest", *flags, f"-n{at_once}", "--dist=worksteal"]
        written = attempt.folder / "outcomes.jsonl"
        try:
            attempt.run([*command, *files], cwd=ROOT, env={outcomes.VARIABLE: written})
        finally:
            attempt.figures += outcomes.summarize(written)


def stages_of(machine: Machine) -> list[Stage]:
    """The first one runs always. Up to `ranks`, the limits add up to 8 minutes."""
    return [
        Stage("doctor", "the machine, and a first check of the kernels", 30, machine.doctor),
        Stage("contract", "the contract suites", 120, machine.contract),
        Stage("demo", "examples/fashion.json on four workers", 50, machine.demo),
        Stage("kill", "the demo with a killed worker", 60, machine.kill),
        Stage("gpt", "examples/gpt.py on four workers", 65, machine.gpt),
        Stage("fused", "the fused step beside PyTorch and a copy", 45, machine.fused),
        Stage("ranks", "four ranks beside DDP and fairscale", 110, machine.ranks),
        Stage("staged", "the demo through pinned memory and TLS", 50, machine.staged),
        Stage("codecs", "each wire's codecs beside a copy", 30, machine.codecs),
        Stage("large", "a step on more than 2^31 elements", 20, machine.large),
        Stage("rest", "the system tests marked `gpu`", 540, machine.rest),
    ]


def parse_arguments() -> argparse.Namespace:
    stages = stages_of(Machine(on_host=False))
    listing = [f"  {stage.name:9}{stage.seconds:4} s  {stage.about}" for stage in stages]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["stages:", *listing, f"\nA run ends after {TOTAL_SECONDS} s at most."]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="STAGE", help="only these, after doctor")
    parser.add_argument("--report", type=Path, default=ROOT / "results/report.md", metavar="FILE")
    parser.add_argument("--host", action="store_true", help="run the kernels on the processor")
    parser.add_argument("--scale", type=float, default=1, help="multiply every time limit by this")
    arguments = parser.parse_args()
    names = [stage.name for stage in stages]
    for name in set(arguments.names) - set(names):
        parser.error(f"there is no stage '{name}'; choose from {', '.join(names)}")
    if not 0 < arguments.scale <= 1000:
        parser.error("--scale must be above 0 and at most 1000")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    machine = Machine(arguments.host)
    first, *others = stages_of(machine)
    chosen = [stage for stage in others if stage.name in arguments.names or not arguments.names]
    title = "on the host's kernels: NO GPU RESULT" if arguments.host else "on a GPU"
    commit = (ROOT / "COMMIT").read_text().strip()
    heading = [f"# Rumor {title}", f"Commit {commit}, {time.strftime('%Y-%m-%d %H:%M %Z')}."]
    return runner.run(
        [first, *chosen],
        heading="\n\n".join(heading + [NO_GPU_RESULT] * arguments.host),
        report=arguments.report.resolve(),
        folder=ROOT / "results",
        env=machine.environment(),
        total_seconds=TOTAL_SECONDS,
        scale=arguments.scale,
    )
