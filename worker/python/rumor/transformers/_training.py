"""One call of train() within a job. The stock loop runs as a single endless epoch: it asks here for
each step's batches, and reports here after each update."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerState
from transformers.trainer_utils import has_length

import rumor.torch as rt
from rumor._worker import Worker
from rumor.accelerate import _process
from rumor.accelerate._preparing import NO_LIMIT, unwrapped
from rumor.errors import Error
from rumor.torch._tracks import said_by_sampler
from rumor.transformers._best_model import BestModel
from rumor.transformers._callbacks import Callbacks
from rumor.transformers._losses import Losses
from rumor.transformers._plan import Plan
from rumor.transformers._results import Results

_logger = logging.getLogger("rumor")
# By the names in TrainingArguments: the flags in TrainerControl.
_DUTIES = {"logging": "should_log", "eval": "should_evaluate", "save": "should_save"}


class Training(TrainerCallback):
    """It is in the run's `state`. Steps are the Trainer's, unless they are called the job's."""

    run: rt.Run
    _best_model: BestModel

    def __init__(
        self,
        trainer: Any,
        loader: Any,
        start: TrainerState,
        least_step: int,
        ignored_keys: list[str] | None,
    ) -> None:
        args, step, epoch = trainer.args, start.global_step, start.epoch or 0
        self._least_step = least_step
        self._trainer = trainer
        self._loader = loader
        self._batches = len(loader) if has_length(loader) else None
        replicas = _process.seat().replicas
        plan = Plan(step).fitted(args, self._batches, replicas, step, epoch)
        read = (step - plan.origin) * replicas * args.gradient_accumulation_steps
        self.plan = dataclasses.replace(plan, first_batch=0 if args.ignore_data_skip else read)
        self.callbacks = Callbacks(trainer)
        self._results = Results(trainer, self.callbacks, ignored_keys)
        self._losses = Losses(args.device)
        self._steps: Iterator[tuple[int, list[Any]]] | None = None
        self._job_step: int | None = None
        self._reached = step
        # The step after which each duty last fell due.
        self._due: dict[str, int] = {}
        self._is_in_epoch = self._was_healed = self._has_stopped = False
        self._resumes = self._tokens = 0
        self._rate: float | None = None
        self._start_time = time.time()

    @property
    def has_joined(self) -> bool:
        return self._steps is not None

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": dataclasses.asdict(self.plan),
            "step": self._reached,
            "callbacks": self.callbacks.state_dict(),
            "results": self._results.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert Worker.current
        info, plan, step = Worker.current.info, Plan(**state["plan"]), state["step"]
        # A resumed job trains for as long as the script now says. A newcomer does as the job does.
        if self._resumes != info.resumes:
            self._resumes = info.resumes
            args = self._trainer.args
            plan = plan.fitted(args, self._batches, info.replicas, step, plan.epoch_at(step))
            if not self.has_joined and self.plan.first_step not in (0, plan.first_step):
                _logger.warning(
                    "rumor: the job's output has step %d, which takes the place of "
                    "resume_from_checkpoint",
                    step,
                )
        if plan.total != self.plan.total:
            self._reschedule(plan.total)
        self.plan, self._was_healed = plan, True
        self.callbacks.load_state_dict(state["callbacks"])
        self._results.load_state_dict(state["results"])

    def _reschedule(self, total: int) -> None:
        trainer, scheduler = self._trainer, self._trainer.lr_scheduler
        trainer.state.max_steps = total
        trainer.state.compute_steps(trainer.args, total)
        # The total is inside its functions, which are in no state.
        if trainer._created_lr_scheduler and isinstance(scheduler, LambdaLR):
            trainer.lr_scheduler = None
            scheduler.lr_lambdas = trainer.create_scheduler(total).lr_lambdas
            trainer.lr_scheduler = scheduler

    def _join(self) -> Iterator[tuple[int, list[Any]]]:
        trainer, args = self._trainer, self._trainer.args
        optimizer = unwrapped(trainer.optimizer)
        if args.max_grad_norm > 0:
            rt.convert(optimizer, max_grad_norm=min(args.max_grad_norm, NO_LIMIT))
        state = {"trainer": self, "scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler:
            state["scaler"] = trainer.accelerator.scaler
        seed = args.seed if args.data_seed is None else args.data_seed
        self.run = rt.join(trainer.model, optimizer, state=state, seed=seed)
        self._check_start()
        self._best_model = BestModel(trainer)
        self._results.follow(self.run)
        plan = self.plan
        self._reached = trainer._initial_global_step = plan.first_step + self.run.step
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        self._show(self._reached)
        count = args.gradient_accumulation_steps
        sharded = said_by_sampler(self._loader)
        data = self.run.shard(
            self._loader, micro_batches=count, sharded=sharded, skip=plan.first_batch
        )
        return self.run.steps(max(plan.total - plan.first_step, 0), data)

    def _check_start(self) -> None:
        if self.plan.first_step + self.run.step < self._least_step and not self._resumes:
            assert Worker.current
            reason = f"the checkpoint of step {self._least_step} was lost with its worker"
            Worker.current.fail(reason)
            raise Error(f"{reason}; run the job again where it is", "precondition")

    def _show(self, step: int) -> None:
        state = self._trainer.state
        state.global_step, state.epoch = step, self.plan.epoch_at(step)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A checkpoint has brought its own intervals, and not every worker has loaded it.
        state.compute_steps(args, self.plan.total)
        state.num_train_epochs = math.ceil(self.plan.epoch_at(self.plan.total))

    def begin_step(self) -> list[Any]:
        """Its batches, or none once the job has finished."""
        # Only now, after callbacks have opened their trackers and frozen what they like.
        self._steps = self._steps or self._join()
        self._heed_stop()
        self._job_step, batches = next(self._steps, (None, []))
        self.callbacks.appoint(self.run.is_first)
        if self._was_healed:
            self._was_healed = False
            self._results.catch_up()
        if self._job_step is None:
            self._finish()
            return []
        step = self.plan.first_step + self._job_step
        self._reached = min(self._reached, step)
        self._show(step)
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self.callbacks.tell("on_epoch_begin")
        self._tokens = self._trainer.state.num_input_tokens_seen
        return batches

    def _heed_stop(self) -> None:
        # At the last step the default flow asks for it, but a fault can still set the job back.
        self.callbacks.want_stop &= self._reached < self.plan.total
        if self.callbacks.want_stop and not self._has_stopped:
            self._has_stopped = True
            self.run.stop()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # All who share gradients must come to the same answer, so no callback has a say.
        step = state.global_step + 1
        is_logged = step == self.plan.total or (step == 1 and args.logging_first_step)
        if args.logging_strategy == "steps":
            is_logged |= step % state.logging_steps == 0
        elif args.logging_strategy == "epoch":
            is_logged |= self.plan.ends_epoch(step - 1, step) is not None
        loss = self._trainer._tr_loss
        self._losses.note(loss, self.run if is_logged else None)
        self.run.log(loss=loss.clone())
        loss.zero_()

    def end_step(self, rate: float | None) -> None:
        job_step, self._job_step = self._job_step, None
        if job_step is None:
            return
        was_taken = self.run.step != job_step
        self._count_work(self.run.live if was_taken else 0)
        step = self.plan.first_step + job_step + was_taken
        self._show(step)
        if not was_taken:
            return
        self._rate = rate
        self._losses.count_step()
        self._reach(step)
        if step < self.plan.total:
            evaluates, saves = self._has_turn("eval"), self._has_turn("save")
            if evaluates or saves:
                with self.run.averaged():
                    self._results.make(evaluates, saves)

    def _count_work(self, replicas: int) -> None:
        """The others are taken to have done as much."""
        trainer, state = self._trainer, self._trainer.state
        own_tokens = state.num_input_tokens_seen - self._tokens
        state.num_input_tokens_seen = self._tokens + own_tokens * replicas
        state.total_flos += trainer.current_flos * replicas
        trainer.current_flos = 0

    def _reach(self, step: int) -> None:
        """Tell the callbacks, and note what has fallen due at this step or at any passed over."""
        args, state = self._trainer.args, self._trainer.state
        before, self._reached = self._reached, step
        self._due = {duty: due for duty, due in self._due.items() if due <= step}
        for duty in _DUTIES:
            interval = getattr(state, f"{duty}_steps")
            if getattr(args, f"{duty}_strategy") == "steps" and interval > 0:
                passed = int((step - 1) // interval * interval)
                if passed > before and (duty != "eval" or passed >= args.eval_delay):
                    self._due[duty] = passed
        self._ask("on_step_end", step)
        if epoch_end := self.plan.ends_epoch(before, step):
            self._end_epoch(epoch_end)
        self._log()

    def _end_epoch(self, step: int) -> None:
        self._is_in_epoch = False
        self._ask("on_epoch_end", step)

    def _ask(self, event: str, step: int) -> None:
        for flag in _DUTIES.values():
            setattr(self._trainer.control, flag, False)
        self.callbacks.tell(event)
        for duty, flag in _DUTIES.items():
            if getattr(self._trainer.control, flag):
                self._due[duty] = max(self._due.get(duty, 0), step)

    def _log(self) -> None:
        if self._due.pop("logging", None) and (loss := self._losses.take_unlogged()) is not None:
            norm = float(unwrapped(self._trainer.optimizer).grad_norm())
            figures = {"loss": loss, "grad_norm": norm, "learning_rate": float(self._rate or 0)}
            self._results.log(figures, self._start_time)

    def _has_turn(self, duty: str) -> bool:
        due = self._due.get(duty, 0) - self.plan.first_step
        return due > 0 and self.run.turn(f"the Trainer's {duty}", due - 1)

    def _finish(self) -> None:
        trainer, args = self._trainer, self._trainer.args
        step = min(self.plan.first_step + self.run.step, max(self.plan.total, self._reached))
        self._show(step)
        if step > self._reached:
            self._reach(step)
        if self._is_in_epoch:
            self._end_epoch(step)
            self._log()
        # It is done again by another if its worker is lost.
        self.run.finish(self._conclude)
        self.callbacks.appoint(self.run.is_leader, on_each_host=args.save_on_each_node)
        self._results.catch_up()
        self._best_model.settle(trainer.state.best_global_step in self._results.saved_here)
        steps = step - trainer._initial_global_step
        trainer._total_loss_scalar = self._losses.mean() * steps
        trainer.control.should_training_stop = True

    def _conclude(self) -> dict[str, float]:
        args, state = self._trainer.args, self._trainer.state
        self.callbacks.appoint(True)
        self._results.catch_up()
        step = state.global_step
        waited = args.eval_delay <= (step if args.eval_strategy == "steps" else state.epoch)
        evaluates = self._due.get("eval") == step or (args.eval_strategy != "no" and waited)
        saves = self._due.get("save") == step or args.save_strategy in ("steps", "epoch")
        metrics = self._results.make(evaluates and not self._results.has_evaluated(step), saves)
        scores = {"loss": metrics.get("eval_loss", self._losses.mean())}
        return scores | {"accuracy": metrics.get("eval_accuracy", 0)}
