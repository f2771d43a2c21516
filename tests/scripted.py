"""A user's own method that trains a real, tiny classifier and scores as it is told to."""

import math
import os
import signal
import sys
import time
from typing import Any

import torch
from torch.nn import functional

from selfreg_ray.methods import ClassifierMethod, ClassifierSettings, Evaluation, Variant, setting


class ScriptedSettings(ClassifierSettings):
    x: float = setting(0.5, "The score is best at 0.7.")
    y: int = setting(0, "Changes nothing.")
    anything: Any = setting(None, "Changes nothing.")
    other: Any = setting(None, "Changes nothing.")
    scores: list[float | str] | None = setting(None, "Each epoch's score, in place of x's.")
    noise: float = setting(0, "Deviation of the seed's effect on the score.")
    diverge: float | None = setting(None, "The x whose loss becomes NaN at step 3.")
    error: str | None = setting(None, "Raised at the first step.")
    pause: float = setting(0, "Seconds that a step sleeps.")
    diary: str | None = setting(None, "A file that gets a line for each step.")
    grab: float = setting(0, "Share of the card's memory that a step takes.")
    fault: str | None = setting(None, "One of FAULTS, which comes at step 3.")
    faulty_above: float = setting(-1, "Only a larger x has the fault.")


def _raise(error):
    raise error


FAULTS = {
    "exit": lambda: sys.exit(3),
    "hang": lambda: time.sleep(10**6),
    "segfault": lambda: os.kill(os.getpid(), signal.SIGSEGV) or time.sleep(9),
    "assert": lambda: _raise(RuntimeError("CUDA error: device-side assert triggered")),
    "memory": lambda: _raise(torch.OutOfMemoryError("CUDA out of memory")),
}


class Scripted(ClassifierMethod):
    settings_type = ScriptedSettings

    def step(self, step):
        settings = self.settings
        if settings.error:
            raise RuntimeError(settings.error)
        if settings.diary and step.workers.rank == 0:
            with open(settings.diary, "a") as diary:
                print(settings.x, step.seed, step.index, os.getpid(), time.time(), file=diary)
        if on_this_node := os.environ.get("SCRIPTED_FAULT"):
            FAULTS[on_this_node]()
        if settings.fault and settings.x > settings.faulty_above and step.index == 3:
            FAULTS[settings.fault]()
        time.sleep(settings.pause)
        if settings.grab and settings.x != 0.5:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.empty(int(settings.grab * total), dtype=torch.uint8, device="cuda")
        images, labels = step.labelled(self.source)
        loss = functional.cross_entropy(self.network(images), labels)
        if settings.x == settings.diverge and step.index == 3:
            loss = loss * math.nan
        step.update(loss, self.scheduled(step))
        return {"task": loss}

    def evaluate(self, epoch):
        settings = self.settings
        luck = torch.Generator().manual_seed(
            self.context.seed + int(settings.x * 1000) + settings.y
        )
        score = 1 - abs(settings.x - 0.7) - 0.1 / (epoch + 1)
        score += settings.noise * float(torch.randn((), generator=luck))
        score = float(settings.scores[epoch]) if settings.scores else score
        if settings.scores and math.isfinite(score):
            self.network.head.bias[0] = score
        learnt = float(self.network.head.weight.abs().sum())
        return Evaluation({"gain": score, "cost": score, "learnt": learnt})

    def pictures(self):
        return {"held_out": self.context.first(self.held_out)[None]}

    @classmethod
    def objectives(cls, data):
        return {"gain": "max", "cost": "min"}

    @classmethod
    def baseline(cls, settings):
        return Variant("far off", settings.model_copy(update={"x": 0.0}))
