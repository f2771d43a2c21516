"""The training loop: the same code in a Tune actor, on Ray Train's workers, and in a test."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from selfreg_ray.data.png import grid, to_png
from selfreg_ray.data.shared import seconds_spent
from selfreg_ray.errors import InputError
from selfreg_ray.methods import Evaluation, Method, Step
from selfreg_ray.methods.workers import Workers
from selfreg_ray.notices import pulse
from selfreg_ray.seeds import derive_seed
from selfreg_ray.store.records import OUT_OF_TIME, Epoch, Look, dominates, finite
from selfreg_ray.training.checkpoint import dump_model, dump_state, optimizers
from selfreg_ray.training.job import Job
from selfreg_ray.training.reports import Trained
from selfreg_ray.training.setup import autocast, build, peak_gpu_memory, resume

# Reading a loss waits for the card, and workers must agree to stop, so both happen this seldom.
CHECK_EVERY = 16
# Fewer steps say too little to be scored on. Each further look needs three times as many.
LEAST_LOOK_STEPS = 8
NOT_FINITE = "the score is not finite"


class Loop:
    """Iterating trains from the record's checkpoint, and yields a report with each new one."""

    def __init__(self, job: Job, workers: Workers, stop: Callable[[], bool] = lambda: False):
        self._reported = time.monotonic()
        self._job, self._workers, self._stop = job, workers, stop
        self._record = job.record
        self._best = job.record.metrics
        self.method: Method[Any] = build(job, workers).train()
        self._first = resume(self.method, job, workers)
        settings = self.method.settings
        self.epoch_steps = settings.epoch_steps or max(
            1, self.method.epoch_size // settings.batch_size
        )
        self.total_steps: int = settings.epochs * self.epoch_steps
        self._pause_step = self._step_of(job.record.until)
        # A final training follows the winner's schedule, and ends where the winner was best.
        self._is_final = job.record.kind == "final"
        self._last_step = (self._is_final and self._pause_step) or self.total_steps
        self._has_weights = bool(job.record.weights)
        recorded = workers.device.type == "cuda" and workers.count == 1
        self.replays: dict[Any, Any] | None = {} if recorded else None
        self._saved = list(optimizers(self.method).values())
        self._names: list[str] = []
        self._unread: list[Tensor] = []
        self._sums: list[Tensor] = []
        self._setup_seconds, self._shared = time.monotonic() - self._reported, seconds_spent()

    def _step_of(self, position: float | None) -> int | None:
        """Within the first epoch, a pause that would save little is moved to that epoch's end."""
        if position is None:
            return None
        step = round(position * self.epoch_steps)
        if position < 1:
            step = max(step, LEAST_LOOK_STEPS * 3 ** len(self._record.looks), self._first + 1)
            step = step if step < 0.75 * self.epoch_steps else self.epoch_steps
        return step

    def __iter__(self) -> Iterator[Trained]:
        alone_on_cpu = self._workers.count == 1 and self._workers.device.type == "cpu"
        check_every = 1 if alone_on_cpu else CHECK_EVERY
        for index in range(self._first, self._last_step):
            self.step(index)
            done = index + 1
            ends_epoch = done % self.epoch_steps == 0
            if not ends_epoch and done % check_every and done != self._pause_step:
                continue
            if fault := self._read_losses(done):
                yield self._finish(Trained(done, state="diverged", reason=fault))
                return
            votes = self._workers.gather_objects((self._stop(), time.time() >= self._job.deadline))
            stopped, late = map(any, zip(*votes, strict=True))
            if stopped:
                return
            if ends_epoch or (late and self._must_score):
                report = self.end_epoch(done, late)
            elif late:
                report = self._finish(Trained(done, state="pruned", reason=OUT_OF_TIME))
            elif done == self._pause_step:
                report = self._look(done)
            elif time.monotonic() - self._reported >= self._job.checkpoint_every:
                report = self._finish(Trained(done))
            else:
                continue
            yield report
            if report.state:
                return

    @property
    def _must_score(self) -> bool:
        return self._job.must_score and not self._has_weights

    def _look(self, done: int) -> Trained:
        """The checkpoint is made first, so that nothing `evaluate` changes reaches the training."""
        assert self._record.until is not None
        report = self._finish(Trained(done, state="paused"))
        evaluation = self._evaluate(0)
        metrics = finite(evaluation.metrics)
        report.look = Look(
            position=self._record.until,
            trained=done / self.epoch_steps,
            metrics=metrics,
            breach=evaluation.breach,
        )
        return self._timed(report)

    @torch.no_grad()
    def _evaluate(self, epoch: int) -> Evaluation:
        # Each worker has BatchNorm statistics of its own shards; all must score one model.
        averaged = [b for name, b in self.method.named_buffers() if ".running_" in name]
        self._workers.average_(averaged)
        return self.method.eval().evaluate(epoch)

    def step(self, index: int) -> None:
        method, workers, seed = self.method, self._workers, self._record.seed
        pulse()
        if not method.training:
            method.train()
        # Dropout and its like draw from the global generator, which so needs no checkpoint.
        generators = torch.cuda.default_generators
        on_card = workers.device.type == "cuda"
        generator = generators[workers.device.index] if on_card else torch.default_generator
        generator.manual_seed(derive_seed(seed, "layers", index, workers.rank))
        step = Step(
            index=index,
            epoch=index // self.epoch_steps,
            progress=index / self.total_steps,
            batch_size=method.settings.batch_size,
            seed=seed,
            workers=workers,
            replays=self.replays,
            saved=self._saved,
        )
        with autocast(workers.device):
            losses = method.step(step)
        self._names = list(losses)
        if losses:
            self._unread.append(torch.stack([v.detach().float() for v in losses.values()]))

    def end_epoch(self, done: int, late: bool = False) -> Trained:
        """If it is `late`, this is the last epoch, and may be a part of one."""
        method, objectives = self.method, self._record.objectives
        number, last = (done - 1) // self.epoch_steps, done == self._last_step or late
        evaluation = self._evaluate(number)
        with torch.no_grad():
            report = Trained(done)
            if last or evaluation.collapsed or (number + 1).bit_count() == 1:
                report.pictures = {
                    tag: picture.tolist() if picture.dim() == 1 else to_png(grid(picture))
                    for tag, picture in method.pictures().items()
                }
        if number < self._record.epochs:
            # It is catching up after a lost checkpoint, and this epoch is on record already.
            self._mean_losses()
            return self._finish(Trained(done))
        for objective in objectives:
            if objective.name not in evaluation.metrics:
                raise InputError(f"the method's evaluate() gives no {objective.name}")
        metrics = finite(evaluation.metrics)
        scored = all(metrics[objective.name] is not None for objective in objectives)
        breach = evaluation.breach or (None if scored else NOT_FINITE)
        if self._is_final:  # It has trained on the images that these scores are of.
            metrics = dict.fromkeys(objective.name for objective in objectives)
        report.epoch = Epoch(
            number=number,
            metrics=metrics,
            losses=self._mean_losses(),
            breach=breach,
            time=time.time(),
        )
        keeps_last = method.keeps_last or self._is_final
        beaten = not keeps_last and dominates(self._best, metrics, objectives)
        if not breach and not beaten:
            self._best, report.epoch.is_best = metrics, True
            self._has_weights = last or not keeps_last
            if self._workers.rank == 0 and self._has_weights:
                report.weights = f"checkpoints/{self._record.id}/epoch-{number}.safetensors"
                report.files[report.weights] = dump_model(method.export())
        if evaluation.collapsed or (last and not self._best):
            report.state = "diverged" if breach == NOT_FINITE else "rejected"
            report.reason = breach
        elif done == self._last_step:
            report.state = "complete"
        elif late:
            # A stage that was cut short is still used.
            report.state = "complete" if self._record.kind == "stage" else "pruned"
            report.reason = OUT_OF_TIME
        elif done == self._pause_step:
            report.state = "paused"
        return self._finish(report)

    def _finish(self, report: Trained) -> Trained:
        if report.state in (None, "paused") and self._workers.rank == 0:
            report.checkpoint = f"checkpoints/{self._record.id}/step-{report.step}.safetensors"
            report.files[report.checkpoint] = dump_state(self.method)
        report.gpu_memory = peak_gpu_memory(self._workers.device)
        return self._timed(report)

    def _timed(self, report: Trained) -> Trained:
        """Adds the time since this was last called."""
        now, shared = time.monotonic(), seconds_spent()
        report.seconds += now - self._reported
        report.setup_seconds += self._setup_seconds + shared - self._shared
        self._reported, self._setup_seconds, self._shared = now, 0, shared
        return report

    def _read_losses(self, done: int) -> str | None:
        """Names the first loss since the last reading that was not finite, if there is one."""
        if not self._unread:
            return None
        losses = torch.stack(self._unread)
        self._workers.average_([losses])
        losses, self._unread = losses.cpu(), []
        self._sums.append(losses)
        for row, column in (~losses.isfinite()).nonzero()[:1].tolist():
            step = done - len(losses) + row
            return f"the {self._names[column]} loss became {losses[row, column]} at step {step}"
        return None

    def _mean_losses(self) -> dict[str, float | None]:
        means = torch.cat(self._sums).mean(0).tolist() if self._sums else []
        self._sums = []
        return finite(dict(zip(self._names, means, strict=True)))
