"""Folders that can be made full: a tmpfs, or a preloaded shim where none may be mounted."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from support.processes import BUILD

_MARK = "RUMOR_CHAOS_MAY_MOUNT"
_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def enter_mount_namespace() -> None:
    """Start this program again in one of its own, if that is allowed."""
    if _MARK in os.environ or not shutil.which(_UNSHARE[0]):
        return
    probe = [*_UNSHARE, "mount", "-t", "tmpfs", "probe", Path(__file__).parent]
    if subprocess.run(probe, capture_output=True, timeout=60).returncode == 0:
        os.execvpe(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.argv], os.environ | {_MARK: "1"})


class Disk:
    """One that only the workers find full."""

    kind = "a preloaded shim"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.env: dict[str, object] = {
            "LD_PRELOAD": BUILD / "tests/chaos/libfull-disk.so",
            "CHAOS_DISK": path,
            "ASAN_OPTIONS": f"{os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0",
        }

    def fill(self) -> None:
        (self.path / "full").touch()

    def make_room(self) -> None:
        (self.path / "full").unlink()


class Tmpfs(Disk):
    kind = "a tmpfs"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.env = {}

    def fill(self) -> None:
        """Shrink it to what it holds. Removing a file makes room again."""
        # That is refused if a file has grown meanwhile.
        while (usage := shutil.disk_usage(self.path)).free:
            if self._resize(str(max(usage.used, 1))) or shutil.disk_usage(self.path) == usage:
                return

    def make_room(self) -> None:
        assert self._resize("50%"), f"cannot resize {self.path}"

    def _resize(self, size: str) -> bool:
        command = ["mount", "--options-mode=ignore", "-o", f"remount,size={size}", str(self.path)]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0


@contextlib.contextmanager
def new_disk(path: Path) -> Iterator[Disk]:
    path.mkdir()
    if _MARK not in os.environ:
        yield Disk(path.resolve())
        return
    subprocess.run(["mount", "-t", "tmpfs", "chaos", path], check=True, timeout=60)
    try:
        yield Tmpfs(path.resolve())
    finally:
        subprocess.run(["umount", "--lazy", path], check=True, timeout=60)
