"""What no shared gradient keeps in step: tests/system/buffered_loop.c."""

import zlib

import pytest

from support.processes import BUILD, DEVICE
from support.scripted import ALGORITHMS, trace

pytestmark = pytest.mark.gpu

STEPS = 60
FIRST_OWNER = 2**60 + 1
FIRST_TABLE = zlib.crc32(bytes(150_001))


@pytest.fixture
def train(coordinator, processes):
    def run(arguments, **fields):
        """Each rank's trace, for a list of each rank's arguments."""
        coordinator.create({"name": "job", "workers": len(arguments), "device": DEVICE, **fields})
        seat = {"RUMOR_COORDINATOR": coordinator.url, "RUMOR_JOB": "job"}
        workers = [
            processes.start(
                [BUILD / "tests/system/buffered_loop", *own], env=seat | {"RUMOR_RANK": rank}
            )
            for rank, own in enumerate(arguments)
        ]
        assert [worker.wait() for worker in workers] == [0] * len(workers)
        return [trace(worker) for worker in workers]

    return run


def test_under_allreduce_every_step_starts_alike(train):
    first, *others = train([[STEPS]] * 3, sync=ALGORITHMS["allreduce"])
    assert others == [first, first]
    assert [line["external"] for line in first] == list(range(STEPS + 1))
    assert [line["counter"] for line in first] == list(range(STEPS + 1))
    assert (first[3]["owner"], first[3]["table"]) == (FIRST_OWNER, FIRST_TABLE)
    assert float(first[-1]["statistic"]) == 1
    assert first[-1]["resting"] == pytest.approx(first[0]["resting"], rel=3e-7)


def test_a_group_starts_every_step_alike(train):
    traces = train([[STEPS]] * 4, sync={"group": {"size": 2}})
    for key in ("external", "statistic"):
        values = [[line[key] for line in lines] for lines in traces]
        assert (values[0], values[2]) == (values[1], values[3])


@pytest.mark.parametrize(
    "fields",
    [{"sync": sync} for name, sync in ALGORITHMS.items() if name != "run-ahead"]
    + [{"topology": {"graph": "ring"}}],
    ids=str,
)
def test_buffers_follow_the_first_rank_while_it_trains(train, fields):
    traces = train([[STEPS]] * 4, **fields)
    for lines in traces:
        assert [line["counter"] for line in lines] == list(range(STEPS + 1))
        assert {line["mask"] for line in lines} == {"0 -inf"}
        assert (lines[-2]["owner"], lines[-2]["table"]) == (FIRST_OWNER, FIRST_TABLE)
        assert lines[-1] == traces[0][-1]


@pytest.mark.parametrize("algorithm", ["gossip", "allreduce", "local-sgd"])
@pytest.mark.parametrize(("culprit", "step"), [(0, 10), (1, 10), (0, STEPS - 1)])
def test_one_workers_nan_is_replaced_and_never_spreads(train, algorithm, culprit, step):
    arguments = [[STEPS, step] if rank == culprit else [STEPS] for rank in range(3)]
    traces = train(arguments, sync=ALGORITHMS[algorithm])
    for rank, lines in enumerate(traces):
        spoiled = [line["step"] for line in lines if line["statistic"] == "nan"]
        assert not spoiled or (rank == culprit and spoiled[-1] < min(step + 20, STEPS))


@pytest.mark.parametrize("algorithm", ["gossip", "allreduce"])
def test_the_final_buffers_are_of_a_worker_that_trained_to_the_end(train, algorithm):
    traces = train([[5], [STEPS], [STEPS]], sync=ALGORITHMS[algorithm])
    assert [lines[-1]["counter"] for lines in traces] == [STEPS] * 3
