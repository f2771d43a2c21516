"""A run as users hold it. Opening one loads neither Ray nor torch."""

import os
from collections.abc import Sequence

from selfreg_ray.results.run import StoredRun


class Run(StoredRun):
    """A run in a folder or at a URL, finished or not.

    It is a snapshot: open the run again to see a search's later progress. Each of its `trials`
    has an `id`, `method`, `params`, `state`, `score`, `metrics` and `test`.
    """

    def export(
        self,
        to: str | os.PathLike[str],
        trial: str | None = None,
        formats: Sequence[str] = ("safetensors",),
        method: str | None = None,
        backbone: str | None = None,
    ) -> str:
        """Writes a model to the new folder `to`, and returns that folder's path or URL.

        Args:
            to: A path or a URL.
            trial: A trial's id. Default: the winner.
            formats: Any of "safetensors", "onnx" and "pt2".
            method: Your own method, as FILE.py:Class, if the model's class is your own.
            backbone: Your own backbone, likewise.
        """
        from selfreg_ray.exports.export import export

        return export(self, to, trial, formats, method, backbone)

    def report(self, to: str | os.PathLike[str] = "report.html") -> str:
        """Writes one self-contained HTML page, and returns its path or URL."""
        from selfreg_ray.views.report import write_report

        return write_report(self, to)
