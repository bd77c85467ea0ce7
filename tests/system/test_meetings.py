"""A C program's own collectives, on the CPU and on the stand-in for CUDA."""

import signal

import pytest

from support.processes import BUILD

STANDIN = BUILD / "tests/standin/librumor-cuda.so"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_meeting_whose_data_is_cut_off_is_repeated_among_the_live(coordinator, processes, device):
    sync = {"algorithm": "allreduce"}
    coordinator.create({"name": "j", "workers": 3, "minWorkers": 1, "device": device, "sync": sync})
    workers = [
        processes.start(
            [BUILD / "tests/system/meeting_loop", *(["2"] if rank == 1 else [])],
            env={
                "RUMOR_COORDINATOR": coordinator.url,
                "RUMOR_JOB": "j",
                "RUMOR_RANK": rank,
                "RUMOR_CUDA_LIBRARY": STANDIN,
                "RUMOR_STANDIN_HOST": f"host-{rank}",
                "RUMOR_STANDIN_GPUS": int(device == "cuda"),
            },
        )
        for rank in range(3)
    ]
    assert [worker.wait() for worker in workers] == [0, -signal.SIGKILL, 0]
    for worker in workers[::2]:
        met = worker.stdout.split()
        assert met[:8] == ["012"] * 7 + ["02"]
        assert met[-2:] == ["02", "02"]
