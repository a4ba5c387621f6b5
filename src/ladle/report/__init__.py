"""A run as one HTML page."""

from ladle.report.report import Report

__all__ = ["Report"]
