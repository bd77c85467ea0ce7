"""Workers on the faulty disk of tests/system/storage/, and what they leave in a folder."""

from pathlib import Path

import pytest

from support.cluster import Coordinator
from support.processes import BUILD, wait_until

MODEL = "model.safetensors"


def use_faulty_programs(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("support.scripted.SCRIPTED_LOOP", BUILD / "tests/system/storage/loop")
    monkeypatch.setattr("support.cluster.WORKER", BUILD / "tests/system/storage/worker")
    for variable in ("RUMOR_RESCUE", "XDG_STATE_HOME"):
        monkeypatch.delenv(variable, raising=False)


def strike(folder: Path, fault: str) -> Path:
    """Removing the file that it returns ends the fault."""
    marker = Path(f"{folder}.{fault}")
    marker.touch()
    return marker


def flip_a_bit(path: Path) -> None:
    """Among its tensors."""
    data = bytearray(path.read_bytes())
    header_end = 8 + int.from_bytes(data[:8], "little")
    data[header_end + 11] ^= 0x40
    path.write_bytes(data)


def contents(folder: Path) -> dict[str, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def saved_steps(output: Path) -> list[int]:
    files = output.glob("checkpoints/step-*/rank-*.safetensors")
    return sorted({int(path.parent.name.removeprefix("step-")) for path in files})


def await_warning(coordinator: Coordinator, job: str, words: str) -> str:
    def find() -> str | None:
        messages = (str(event["message"]) for event in coordinator.events(job, "warning"))
        return next((message for message in messages if words in message), None)

    return wait_until(find, f"a warning with '{words}'")


def await_failure(coordinator: Coordinator, job: str) -> str:
    return str(coordinator.wait_for_state(job, "failed")["reason"])


def memory_bytes(status: str, field: str) -> int:
    """A figure of /proc/PID/status."""
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024
