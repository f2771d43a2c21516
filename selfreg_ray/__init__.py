"""Hyperparameter search for vision models that must work on images unlike their training data.

Names are imported on first use, so that reading a run loads neither Ray nor torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from selfreg_ray.errors import InputError, SearchError

__version__ = "0.1.0"

_HOMES = {
    "auto": "api.automatic:auto",
    "compare": "results.comparing:compare",
    "search": "api.searching:search",
    "resume": "api.searching:resume",
    "train": "api.searching:train",
    "trainer": "api.single:trainer",
    "check": "api.forecast:check",
    "submit": "runtime.submission:submit",
    "open_run": "api.run:Run",
    "load_model": "exports.exported:load_model",
}
__all__ = [
    "InputError",
    "SearchError",
    "auto",
    "check",
    "compare",
    "load_model",
    "open_run",
    "resume",
    "search",
    "submit",
    "train",
    "trainer",
]

if TYPE_CHECKING:
    from selfreg_ray.api.automatic import auto
    from selfreg_ray.api.forecast import check
    from selfreg_ray.api.run import Run as open_run
    from selfreg_ray.api.searching import resume, search, train
    from selfreg_ray.api.single import trainer
    from selfreg_ray.exports.exported import load_model
    from selfreg_ray.results.comparing import compare
    from selfreg_ray.runtime.submission import submit


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'selfreg_ray' has no attribute '{name}'")
    module, _, attribute = _HOMES[name].partition(":")
    return getattr(importlib.import_module(f"selfreg_ray.{module}"), attribute)
