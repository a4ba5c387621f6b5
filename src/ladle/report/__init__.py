"""Records a training run, and saves it as one HTML page."""

from ladle.report.report import Report

__all__ = ["Report"]
