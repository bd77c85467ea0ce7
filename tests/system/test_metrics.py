"""Logged values on their way out: as CSV, and as TensorBoard's event files."""

import csv
import io
import struct

import pytest

from support.processes import RUMOR, wait_until
from support.protocol import start_talkers

# As logged, and as a column's name.
NAMES = {
    "val/acc": "val/acc",
    'a,"b"\né': 'a,"b"?é',
    "=cmd()": "'=cmd()",
    " @x;-y": " '@x;'-y",
    "step": "logged/step",
}


@pytest.fixture
def log(coordinator):
    (talker,) = start_talkers(coordinator, 1)

    def log(step, values):
        talker.standing["progress"] = {"step": step}
        named = [{"name": name, "value": value} for name, value in values.items()]
        talker.call("Heartbeat", metrics={"steps": step, "lr": 1 / step, "values": named})
        path = "/v1/jobs/talk/metrics"
        wait_until(
            lambda: any(p["step"] == step for p in coordinator.call("GET", path)["points"]),
            f"a point at step {step}",
        )

    return log


def test_csv_has_a_column_for_each_name_and_outlasts_a_restart(coordinator, rumor, log):
    log(2, {"loss": 3})
    log(4, dict.fromkeys(NAMES, -0.5))
    log(8, {"loss": 1, "val/acc": "NaN"})
    coordinator.process.terminate()
    coordinator.start()
    text = rumor("metrics", "talk", "--coordinator", coordinator.url).stdout
    assert text == coordinator.request("GET", "/v1/jobs/talk/metrics?format=csv").body.decode()
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [(row["step"], row["loss"], row["lr"]) for row in rows] == [
        ("2", "3", "0.5"),
        ("4", "3", "0.25"),
        ("8", "1", "0.125"),
    ]
    for column in NAMES.values():
        assert [row[column] for row in rows] == ["", "-0.5", ""]


def masked_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def records(data):
    while data:
        size, size_crc = struct.unpack_from("<QI", data)
        record, crc = struct.unpack_from(f"<{size}sI", data, 12)
        assert (size_crc, crc) == (masked_crc32c(data[:8]), masked_crc32c(record))
        yield record
        data = data[16 + size :]


def test_an_event_file_follows_the_job_and_a_second_export_replaces_it(
    coordinator, processes, tmp_path, log
):
    command = [RUMOR, "metrics", "talk", "--coordinator", coordinator.url]
    command += ["--tensorboard", tmp_path / "my runs"]
    log(2, {"acc": 0.25})
    follower = processes.start([*command, "--follow"], "metrics")
    wait_until(lambda: follower.stdout, "the file's name")
    (file,) = (tmp_path / "my runs/talk").glob("events.out.tfevents.*")
    log(4, {"acc": 0.75})
    wait_until(lambda: b"acc\x15" + struct.pack("<f", 0.75) in file.read_bytes(), "the new point")
    coordinator.call("POST", "/v1/jobs/talk:cancel")
    assert follower.wait() == 0
    followed = file.read_bytes()
    version, *points = records(followed)
    assert version.endswith(b"brain.Event:2")
    assert [point[9:11] for point in points] == [b"\x10\x02", b"\x10\x04"]
    processes.run(command)
    assert [each.read_bytes() for each in file.parent.iterdir()] == [followed]
