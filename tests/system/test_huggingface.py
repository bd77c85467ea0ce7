"""Hugging Face's Trainer and Accelerate within a job."""

import importlib.util
import json
import signal

import pytest

from support import binding
from support.processes import TIMEOUT

binding.require()
torch = pytest.importorskip("torch")
if not all(map(importlib.util.find_spec, ("accelerate", "peft", "transformers"))):
    pytest.skip("needs transformers, accelerate and peft", allow_module_level=True)
hf_jobs = pytest.importorskip("hf_jobs")
load_file = pytest.importorskip("safetensors.torch").load_file

pytestmark = pytest.mark.gpu

job = hf_jobs.job
# However slow an evaluation is, it costs no batch. The impatient train on at once.
LOCK_STEP = {"sync": {"algorithm": "allreduce"}, "timeouts": {"awaySeconds": TIMEOUT}}
IMPATIENT = LOCK_STEP | {"timeouts": {"awaySeconds": 0}}


def checkpoints(job, folder="out"):
    return sorted(
        int(path.name.split("-")[1]) for path in job.folder.glob(f"{folder}/checkpoint-*")
    )


def assert_linear(rates, first, total):
    assert rates
    assert [rate for _, rate in rates] == pytest.approx([first * (1 - s / total) for s, _ in rates])


def test_the_example_equals_the_stock_trainer_on_the_joined_batch(job):
    job.alone("make_language_model")
    flags = "--train_sampling_strategy sequential --max_grad_norm 0.05 --logging_steps 2"
    flags += " --per_device_train_batch_size"
    stock = job.alone("example", flags=f"{flags} 8 --output_dir stock", stock=True)
    alone = job.alone("example", flags=f"{flags} 8 --output_dir alone")
    shared = f"{flags} 2 --gradient_accumulation_steps 2"
    first, second = job.run("example", fields=LOCK_STEP, flags=shared)

    assert alone == stock
    for name in ("steps", "epochs", "saves"):
        assert first[name] == second[name] == stock[name]
    assert not second["logs"]
    for name in ("logs", "rates", "scores"):
        torch.testing.assert_close(first[name], stock[name], rtol=1e-4, atol=1e-7)
    assert all(norm > 0.05 for _, _, norm in stock["logs"])
    ours, theirs = (
        load_file(job.folder / f"{n}/adapter_model.safetensors") for n in ("lora", "stock")
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def test_the_example_survives_the_worker_that_logs(job):
    job.alone("make_language_model")
    # With both workers required, the job cannot end before the replacement has started.
    job.create(minWorkers=2, sync={"algorithm": "auto"})
    flags = "--num_train_epochs 5 --logging_steps 1 --bf16 --use_cpu --optim adafactor"
    victim = job.start(0, "example", flags=flags, signal_at=8)
    survivor = job.start(1, "example", flags=flags)
    victim.join(TIMEOUT)
    replacement, survivor = map(job.result, (job.start(0, "example", flags=flags), survivor))

    assert job.coordinator.job(job.name)["result"]["steps"] == 30
    assert survivor["steps"][-1] == replacement["steps"][-1] == 30
    assert replacement["steps"][0] >= 8
    assert survivor["epochs"] == [1, 2, 3, 4, 5]
    assert_linear(survivor["rates"] + replacement["rates"], 1e-3, 30)
    assert survivor["scores"] == replacement["scores"]
    state = json.loads((job.folder / "lora/checkpoint-30/trainer_state.json").read_text())
    assert [entry["step"] for entry in state["log_history"]] == list(range(1, 31))


def test_another_worker_logs_when_the_first_is_lost_for_good(job):
    job.create(minWorkers=1, **LOCK_STEP)
    options = {"max_steps": 20, "logging_steps": 1, "scales": True}
    job.start(0, "train", witnessing={"signal_at": 5}, **options)
    survivor = job.result(job.start(1, "train", **options))
    assert survivor["steps"] == list(range(1, 21))
    assert survivor["begins"] == [False, True]
    assert [step for step, _, _ in survivor["logs"]][-10:] == list(range(11, 21))
    assert survivor["is_main"] and checkpoints(job) == [20]


def test_intervals_and_the_schedule_hold_when_steps_jump(job):
    intervals = {"eval_strategy": "steps", "eval_steps": 25, "save_steps": 25}
    fields = {"sync": {"algorithm": "stream", "every": 1, "staleness": 8}}
    slow, quick = job.run(
        "train", fields=fields, streams=True, max_steps=100, learning_rate=0.02, **intervals
    )

    assert len(slow["steps"]) < 100
    assert slow["end"] == quick["end"] == (100, 1)
    assert_linear(slow["rates"] + quick["rates"], 0.02, 100)
    evaluated = sorted(slow["evaluated"] + quick["evaluated"])
    assert [step // 25 for step in evaluated] == [1, 2, 3, 4]
    assert evaluated == checkpoints(job) == slow["history"] == quick["history"]
    assert sorted(slow["scores"]) == sorted(quick["scores"])
    assert [step for step, _ in sorted(slow["scores"])] == evaluated == sorted(quick["saves"])
    assert not set(slow["read"]) & set(quick["read"])
    assert slow["is_fused"] and slow["final_loss"] == quick["final_loss"] < 0.5


def test_a_long_evaluation_stops_nobody_and_leaves_no_gap_in_the_log(job):
    options = {"eval_strategy": "steps", "eval_steps": 10, "save_steps": 10, "logging_steps": 5}
    first, second = job.run("train", fields=IMPATIENT, held_at=10, max_steps=25, **options)
    assert (first["evaluated"], second["evaluated"]) == ((10, 25), (20,))
    assert first["history"] == second["history"] == checkpoints(job) == [10, 20, 25]
    assert sorted(first["scores"]) == sorted(second["scores"]) and len(first["scores"]) == 3
    assert {5, 10, 15, 20} <= {step for step, _, _ in first["logs"]} and not second["logs"]
    assert second["begins"] == [False]
    shown = job.coordinator.logged(job.name)
    assert shown["lr"] > 0 and shown["grad_norm"] > 0 and shown["eval_loss"] > 0


@pytest.mark.parametrize("algorithm", ["allreduce", "gossip"])
def test_early_stopping_ends_the_job_with_the_best_model(job, algorithm):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2}
    options |= {"load_best_model_at_end": True, "num_train_epochs": 10**6}
    options |= {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    workers = job.run("train", fields={"sync": {"algorithm": algorithm}}, patience=3, **options)

    scores = dict(workers[0]["scores"])
    best = min(scores, key=scores.get)
    assert len(scores) >= 4 and checkpoints(job) == [best, max(scores)]
    for worker in workers:
        assert worker["best"] == (best, f"out/checkpoint-{best}")
        assert worker["final_loss"] == pytest.approx(scores[best])
    assert min(rate for worker in workers for _, rate in worker["rates"]) < 0.002
    if algorithm == "allreduce":
        first, second = (dict(worker["rates"]) for worker in workers)
        assert all(first[step] == second[step] for step in first.keys() & second.keys())


@pytest.mark.parametrize("through", ["output_dir", "output"])
def test_a_preempted_job_goes_on_where_it_was(job, through):
    options = {"num_train_epochs": 2}
    unbroken, _ = job.run("train", fields=LOCK_STEP, **options)
    # It is incomplete, so no resume may take it.
    (job.folder / "out/checkpoint-24/trainer_state.json").unlink()

    fields = LOCK_STEP | ({"output": str(job.folder / "job")} if through == "output" else {})
    job.create("preempted", **fields)
    witnessing = {"signal_at": 15, "number": signal.SIGTERM}
    for worker in [job.start(rank, "train", witnessing=witnessing, **options) for rank in (0, 1)]:
        worker.join(TIMEOUT)
        assert worker.exitcode == 1
    assert checkpoints(job) == [15, 24]
    assert (job.folder / "out/_rescue").exists() == (through == "output_dir")

    resumed, _ = job.run("train", fields=fields, resume=through == "output_dir", **options)
    assert resumed["end"] == (24, 2) and resumed["epochs"] == [2]
    assert resumed["read"] == unbroken["read"][15 * 4 :]
    assert resumed["rates"] == unbroken["rates"][15:]
    torch.testing.assert_close(resumed["weights"], unbroken["weights"])


def test_fewer_workers_finish_the_epochs_that_are_left(job):
    fields = LOCK_STEP | {"output": str(job.folder / "job")}
    job.create(**fields)
    witnessing = {"signal_at": 15, "number": signal.SIGTERM}
    for worker in [
        job.start(r, "train", witnessing=witnessing, num_train_epochs=2) for r in (0, 1)
    ]:
        worker.join(TIMEOUT)
    (alone,) = job.run("train", workers=1, fields=fields, num_train_epochs=2)
    assert alone["end"] == (15 + 18, 2)
    assert len(set(alone["read"])) == 18 * 4
    assert_linear(alone["rates"], 0.01, 33)


def test_what_would_not_be_one_job_is_refused(job):
    (messages,) = job.run("refusals", workers=1, fields={"output": str(job.folder / "job")})
    wanted = {
        "lone scheduler": "register_for_checkpointing()",
        "deepspeed": "`deepspeed` cannot run in a Rumor job",
        "batch finder": "remove `auto_find_batch_size`",
        "plugin": "`fsdp_plugin` cannot run in a Rumor job",
        "one folder": "both the job's output and the Trainer's output_dir",
        "stock Trainer": "adapt(YourTrainer)",
        "stock Accelerator": "rumor.accelerate.Accelerator",
        "stock loop": "accelerator.steps(total, loader)",
    }
    assert {name: text for name, text in messages.items() if wanted[name] not in text} == {}


def test_accelerator_equals_one_process_on_the_joined_batch_through_a_loss(job):
    alone = job.alone("accelerated", batch=16, accumulated=1, epochs=3, scored_every=6)
    job.create(minWorkers=2, **LOCK_STEP)
    options = {"batch": 4, "accumulated": 2, "epochs": 3, "scored_every": 6}
    first = job.start(0, "accelerated", **options)
    job.start(1, "accelerated", die_at=7, **options).join(TIMEOUT)
    second, first = map(job.result, (job.start(1, "accelerated", **options), first))

    assert first["rates"] == pytest.approx(alone["rates"]) and len(alone["rates"]) == 18
    assert second["rates"] == {
        step: first["rates"][step] for step in range(min(second["rates"]), 18)
    }
    assert (first["is_main"], second["is_main"], second["logged"]) == (True, False, [])
    torch.testing.assert_close(first["logged"], alone["logged"], rtol=1e-4, atol=0)
    for worker in (first, second):
        torch.testing.assert_close(worker["weights"], alone["weights"], rtol=1e-4, atol=1e-5)
        assert worker["loss"] == pytest.approx(alone["loss"], rel=1e-4)


def test_accelerator_trains_on_during_an_evaluation_and_logs_in_one_place(job):
    options = {"batch": 4, "accumulated": 1, "epochs": 2, "scored_every": 10, "held": True}
    first, second = job.run("accelerated", fields=IMPATIENT, **options)
    assert sorted(step for step, _ in first["logged"]) == [10, 20] and not second["logged"]
    assert job.coordinator.logged(job.name)["tracked_loss"] > 0
    assert sorted(path.name for path in job.folder.glob("model-*")) == [
        "model-10.pt",
        "model-20.pt",
    ]


def test_a_newcomer_ends_where_the_job_does_and_brings_no_other_schedule(job):
    job.create(**LOCK_STEP)
    workers = [job.start(rank, "one_epoch", horizon=1000) for rank in range(2)]
    job.wait_for_more_steps(0, 2)
    assert job.coordinator.request("PATCH", "/v1/jobs/job", {"workers": 3}).status == 200
    assert "the job began with 2 workers" in job.result(job.start(2, "one_epoch", horizon=1500))
    workers.append(job.start(2, "one_epoch", horizon=1000))
    assert [job.result(worker) for worker in workers] == [299] * 3


def test_calls_that_scripts_make_on_all_processes(job):
    for seen in job.run("stock_habits", fields=LOCK_STEP):
        assert (seen.pop("tokens"), seen.pop("scored")) == (([5, 5], 10), 12)
        assert seen == {"data": True, "lengths": (12, 12), "model": True}
    saved = sorted(job.folder.glob("project/checkpoints/*/model.safetensors"))
    assert [path.parent.name for path in saved] == ["checkpoint_2", "checkpoint_3"]


def test_machines_that_share_no_disk_resume_and_end_with_the_best_model(job):
    options = {"eval_strategy": "steps", "eval_steps": 5, "save_steps": 5, "patience": 100}
    options |= {"load_best_model_at_end": True}

    def start(name, hosts, **more):
        job.create(name, minWorkers=2, **LOCK_STEP)
        return [job.start(r, "train", host=hosts[r], **options, **more) for r in (0, 1)]

    first, second = map(job.result, start("first", "ab", max_steps=10))
    assert checkpoints(job, "a/out") == [5, 10] and not checkpoints(job, "b/out")
    best = load_file(job.folder / "a/out/checkpoint-5/model.safetensors")
    for worker in (first, second):
        torch.testing.assert_close(dict(worker["weights"]), best, rtol=0, atol=0)

    for worker in start("misplaced", "ba", max_steps=20, resume=True):
        worker.join(TIMEOUT)
        assert worker.exitcode == 1

    # Neither the second worker nor its replacement has the checkpoint.
    options |= {"max_steps": 20, "resume": "out/checkpoint-10"}
    job.create("resumed", minWorkers=2, **LOCK_STEP)
    survivor = job.start(0, "train", host="a", **options)
    job.start(1, "train", host="b", witnessing={"signal_at": 12}, **options).join(TIMEOUT)
    for worker in map(job.result, (job.start(1, "train", host="c", **options), survivor)):
        assert worker["steps"][0] > 10 and worker["end"][0] == 20
        assert_linear(worker["rates"][1:], 0.01, 20)
        torch.testing.assert_close(dict(worker["weights"]), best, rtol=0, atol=0)
