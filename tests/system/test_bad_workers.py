"""One worker's weights run away, or it trains something else. Nobody else's model is touched."""

import json
import signal

import pytest

from support.processes import wait_until
from support.scripted import ALGORITHMS, held, release, trace

pytestmark = pytest.mark.gpu


def assert_unspoiled(job, ranks):
    """Weights start at 0 and are pulled towards 1, so a sound loss is never above 1."""
    for rank in ranks:
        losses = [line["loss"] for line in trace(job.workers[rank])]
        assert 0 <= min(losses) <= max(losses) <= 1


@pytest.mark.parametrize(
    ("algorithm", "value"),
    [*((name, "1e30") for name in ALGORITHMS), ("gossip", "-1e4"), ("allreduce", "1e4")],
)
def test_a_huge_weight_touches_no_peers_model(scripted_job, algorithm, value):
    job = scripted_job(4, "steps=40", sync=ALGORITHMS[algorithm])
    culprit = job.start(0, "spoil=7", f"value={value}")
    assert job.start_rest().succeeds()["loss"] < 0.5
    assert_unspoiled(job, (2, 3) if "group" in ALGORITHMS[algorithm] else (1, 2, 3))
    assert "ran away" in culprit.stderr
    assert not any("ran away" in job.workers[rank].stderr for rank in (1, 2, 3))


def test_a_huge_weight_is_not_hidden_by_a_narrow_wire(scripted_job):
    job = scripted_job(2, "steps=40", sync={"wire": "fp16"})
    job.start(1, "spoil=7")
    assert job.start_rest().succeeds()["loss"] < 0.01
    assert_unspoiled(job, [0])


def test_two_bad_neighbours_do_not_vouch_for_each_other(scripted_job):
    job = scripted_job(4, "steps=40")
    for rank in (0, 1):
        job.start(rank, "spoil=7")
    assert job.start_rest().succeeds()["loss"] < 0.01
    assert_unspoiled(job, (2, 3))


@pytest.mark.parametrize("value", ["1e30", "nan"])
@pytest.mark.parametrize("algorithm", ["gossip", "allreduce", "local-sgd"])
def test_a_weight_that_goes_bad_after_the_last_step_stays_out_of_the_mean(
    scripted_job, algorithm, value
):
    job = scripted_job(3, "steps=40", "pace=0", sync=ALGORITHMS[algorithm])
    job.start(0, "spoil=40", f"value={value}")
    assert job.start_rest().succeeds()["loss"] < 0.01


@pytest.mark.parametrize("algorithm", ["gossip", "allreduce", "local-sgd"])
def test_weights_that_jump_on_every_worker_are_kept(scripted_job, algorithm):
    job = scripted_job(3, "steps=20", "spoil=5", "value=1e6", sync=ALGORITHMS[algorithm])
    assert job.start_rest().succeeds()["loss"] > 1e6
    assert not any("ran away" in worker.stderr for worker in job.workers.values())


@pytest.mark.parametrize(
    ("word", "difference"),
    [
        ("seed=1", "the seed is 1 here, but 0 on rank"),
        (
            f"optimizer={json.dumps({'kind': 'sgd', 'lr': 0.5, 'momentum': 0.5})}",
            "lr is 0.5 here, but 0.05 on rank",
        ),
    ],
    ids=["seed", "rate"],
)
def test_a_worker_that_trains_otherwise_is_refused(scripted_job, word, difference):
    job = scripted_job(2).start_rest()
    job.mixes()
    job.kill(1)
    stranger = job.start(1, word)
    assert stranger.wait() == 1
    assert difference in stranger.stderr
    job.start(1)
    job.mixes()
    job.finish()


def test_a_stop_right_after_the_fault_saves_a_sound_peer(scripted_job, tmp_path):
    output = tmp_path / "out"
    job = scripted_job(2, "step=40", output=str(output))
    job.start(0, "spoil=40", "quit=41")
    peer = job.start(1, "quit=41")
    release(*job.all_held("step=40"))
    assert [worker.wait() for worker in job.workers.values()] == [1, 1]
    assert "hundredfold" in job.workers[0].stderr
    assert [file.name for file in output.glob("checkpoints/*/*")] == ["rank-1.safetensors"]
    assert "hundredfold" not in peer.stderr


def test_a_lone_worker_whose_weights_grow_goes_on_saving(scripted_job, tmp_path):
    saving = {"output": str(tmp_path / "out"), "checkpoint": {"every": 10}}
    scripted_job(1, "steps=15", "spoil=3", "value=1e6", **saving).start_rest().succeeds()
    assert (tmp_path / "out/checkpoints/step-10/rank-0.safetensors").exists()


def slow(rate=0.001, kind="sgd"):
    return f"optimizer={json.dumps({'kind': kind, 'lr': rate})}"


def test_a_node_does_not_vouch_for_itself(scripted_job):
    sync = {"algorithm": "average", "every": 200, "group": {"size": 2}}
    job = scripted_job(4, "steps=300", "pace=0", slow(), sync=sync)
    for rank in (0, 1):
        job.start(rank, "spoil=7")
    assert job.start_rest().succeeds()["loss"] < 1
    assert_unspoiled(job, (2, 3))


@pytest.mark.parametrize("algorithm", ["gossip", "average"])
def test_a_worker_that_never_trains_overrules_nobody(scripted_job, algorithm):
    job = scripted_job(
        3, "steps=200", "pace=0", slow(100, "adam"), sync={"algorithm": algorithm, "every": 1}
    )
    idler = held(job.start(0, "load=0"), "load=0")
    idler.signal(signal.SIGUSR2)
    release(idler)
    assert job.start_rest().succeeds()["step"] == 200
    assert not any("ran away" in worker.stderr for worker in job.workers.values())


def test_a_runaway_that_outlives_its_last_peer_goes_back_to_the_checkpoint(scripted_job, tmp_path):
    saving = {"output": str(tmp_path / "out"), "checkpoint": {"every": 55}}
    sync = {"algorithm": "average", "every": 50}
    job = scripted_job(2, "steps=100", "pace=0", "step=70", slow(), sync=sync, **saving)
    job.start(0)
    survivor = job.start(1, "spoil=60")
    job.all_held("step=70")
    wait_until(
        lambda: len(list(tmp_path.glob("out/checkpoints/step-55/rank-*"))) == 2, "a checkpoint"
    )
    job.kill(0)
    release(survivor)
    assert job.succeeds()["loss"] < 1
    assert "resumed at step 55" in survivor.stderr


def test_a_jump_that_a_mean_has_confirmed_is_saved_in_the_output(scripted_job, tmp_path):
    words = ["pace=0", "spoil=1", "value=1e5", "quit=60", slow(0.0001)]
    sync = {"algorithm": "average", "every": 50}
    job = scripted_job(2, *words, sync=sync, output=str(tmp_path / "out")).start_rest()
    assert [worker.wait() for worker in job.workers.values()] == [1, 1]
    assert list(tmp_path.glob("out/checkpoints/step-60/rank-*"))


def trains_on_alone(job, survivor):
    job.mixes(rounds=1)
    job.finish()
    assert "ran away" not in survivor.stderr


def test_a_newcomer_whose_donor_dies_at_once_keeps_a_large_model(scripted_job):
    job = scripted_job(2, slow(1e-6))
    job.start_rest("spoil=0", "value=200").mixes(rounds=20)
    job.kill(1)
    job.mixes()
    newcomer = held(job.start(1, "restore=0"), "restore=0")
    job.kill(0)
    release(newcomer)
    trains_on_alone(job, newcomer)


def test_weights_that_grew_while_alone_outlast_a_short_visit(scripted_job):
    job = scripted_job(2, slow(1e-6), sync={"every": 100})
    survivor = job.start(0, "step=150", "spoil=500", "value=5000")
    job.start(1, "quit=150").wait()
    del job.workers[1]
    release(held(survivor, "step=150"))
    wait_until(lambda: trace(survivor)[-1]["step"] > 500, "the growth")
    job.start(1)
    job.mixes(rounds=1)
    job.kill(1)
    trains_on_alone(job, survivor)
