"""A run as users hold it. Opening one loads neither Ray nor torch."""

import os
from collections.abc import Sequence

from selfreg_ray.results.run import StoredRun


class Run(StoredRun):
    """A snapshot: open the run again to see a search's later progress."""

    def export(
        self,
        to: str | os.PathLike[str],
        trial: str | None = None,
        formats: Sequence[str] = ("safetensors",),
        method: str | None = None,
        backbone: str | None = None,
    ) -> str:
        """Writes a trial's best model to a new folder, and returns that folder's path or URL."""
        from selfreg_ray.exports.export import export

        return export(self, to, trial, formats, method, backbone)

    def report(self, to: str | os.PathLike[str] = "report.html") -> str:
        """Writes one self-contained HTML page, and returns its path or URL."""
        from selfreg_ray.views.report import write_report

        return write_report(self, to)
