"""Evaluations and saves. One worker makes each, and all take it into their Trainer's state."""

import bisect
import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

import rumor.torch as rt
from rumor.accelerate._reports import Report, Reports, portable
from rumor.transformers import _checkpoints
from rumor.transformers._callbacks import Callbacks

_SHARED = (
    *("best_metric", "best_global_step", "best_model_checkpoint"),
    *("log_history", "num_input_tokens_seen", "total_flos"),
)


class Results:
    def __init__(self, trainer: Any, callbacks: Callbacks, ignored_keys: list[str] | None) -> None:
        self._trainer = trainer
        self._callbacks = callbacks
        self._ignored_keys = ignored_keys
        self._earlier_checkpoints = _checkpoints.complete_steps(trainer.args.output_dir)
        # The reports that have gone into the state and into the scheduler. A heal replaces these.
        self._applied: set[str] = set()
        self._scheduled: set[str] = set()
        # Those that this process's other callbacks have heard.
        self._heard: set[str] = set()
        self._logged_step = 0
        self.saved_here: set[int] = set()

    def follow(self, run: rt.Run) -> None:
        """Once it has joined. What the job had found before is no news."""
        self._heard = set(self._applied)
        self._logged_step = max((e["step"] for e in self._trainer.state.log_history), default=0)
        self._reports = Reports(run, "trainer", self._receive)

    def state_dict(self) -> dict[str, Any]:
        shared = {name: getattr(self._trainer.state, name) for name in _SHARED}
        shared["log_history"] = list(map(portable, shared["log_history"]))
        applied, scheduled = sorted(self._applied), sorted(self._scheduled)
        return {"state": shared, "applied": applied, "scheduled": scheduled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._trainer.state).update(state["state"])
        self._applied, self._scheduled = set(state["applied"]), set(state["scheduled"])

    def log(self, figures: dict[str, float], start_time: float) -> None:
        self._logged_step = self._trainer.state.global_step
        self._trainer.log(figures, start_time)

    def catch_up(self) -> None:
        """With the reports, and with the losses that others logged while this worker was away."""
        for entry in list(self._trainer.state.log_history):
            if "loss" in entry and entry["step"] > self._logged_step:
                figures = dict(entry)
                self._logged_step = figures.pop("step")
                with self._back_at(self._logged_step, entry.get("epoch")):
                    self._callbacks.replay(("on_log", figures), to_stateful=False, to_others=True)
        for report in sorted(self._reports.known(), key=operator.itemgetter("step")):
            self._take_in(report)

    def has_evaluated(self, step: int) -> bool:
        return f"evaluation {step}" in self._applied

    def make(self, evaluates: bool, saves: bool) -> dict[str, Any]:
        """With the mean model. Both are reported together, so a best score has its checkpoint."""
        trainer = self._trainer
        reports, metrics = [], {}
        if evaluates:
            with self._callbacks.recording() as events:
                metrics = portable(trainer.evaluate(ignore_keys=self._ignored_keys))
            reports.append(self._describe("evaluation", events=events, metrics=metrics))
        self.catch_up()
        if evaluates:
            trainer.control.should_save = False
            is_best = self._take_in(reports[0])
            saves |= trainer.control.should_save
            saves = is_best if trainer.args.save_strategy == "best" else saves
        if saves:
            _checkpoints.save(trainer)
            self.saved_here.add(trainer.state.global_step)
            reports.append(self._describe("checkpoint", events=[("on_save", {})]))
            self._take_in(reports[-1])
        self._reports.post(reports)
        if saves:
            self.catch_up()
            kinds = (name.split() for name in self._applied)
            ours = sorted(int(step) for kind, step in kinds if kind == "checkpoint")
            earlier = [step for step in self._earlier_checkpoints if step not in ours]
            _checkpoints.rotate(trainer, earlier + ours)
        return metrics

    def _describe(self, kind: str, **fields: Any) -> Report:
        step, epoch = self._trainer.state.global_step, self._trainer.state.epoch
        return {"id": f"{kind} {step}", "step": step, "epoch": epoch, **fields}

    @contextlib.contextmanager
    def _back_at(self, step: int, epoch: float | None) -> Iterator[None]:
        state = self._trainer.state
        now = state.global_step, state.epoch
        state.global_step, state.epoch = step, epoch
        try:
            yield
        finally:
            state.global_step, state.epoch = now

    def _receive(self, report: Report) -> None:
        """At the same step on all who share gradients, so that their rates stay equal."""
        self._take_in(report)
        scheduler = self._trainer.lr_scheduler
        follows_scores = isinstance(scheduler, ReduceLROnPlateau | GreedyLR)
        if follows_scores and "metrics" in report and report["id"] not in self._scheduled:
            self._scheduled.add(report["id"])
            name = self._trainer.args.metric_for_best_model.removeprefix("eval_")
            scheduler.step(report["metrics"][f"eval_{name}"])

    def _take_in(self, report: Report) -> bool:
        """Says whether it is a new best score."""
        name, step, state = report["id"], report["step"], self._trainer.state
        applies, is_news = name not in self._applied, name not in self._heard
        if not applies and not is_news:
            return False
        self._applied.add(name)
        self._heard.add(name)
        if applies and "metrics" not in report and step == state.best_global_step:
            folder = _checkpoints.folder_of(self._trainer.args.output_dir, step)
            state.best_model_checkpoint = str(folder)
        with self._back_at(step, report["epoch"]):
            for event, figures in report["events"]:
                if applies and event == "on_log":
                    entry = figures | {"step": step}
                    bisect.insort(state.log_history, entry, key=operator.itemgetter("step"))
                figures = dict(figures)
                self._callbacks.replay((event, figures), to_stateful=applies, to_others=is_news)
                # A callback may add the very metric by which the best is chosen.
                if event == "on_evaluate":
                    report["metrics"] |= portable(figures)
            if applies and "metrics" in report:
                return bool(self._trainer._determine_best_metric(report["metrics"], None))
        return False
