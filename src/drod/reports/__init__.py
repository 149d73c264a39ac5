"""Pages, tables and figures from finished runs. Nothing here imports PyTorch or a run's plugins."""

from drod.reports.run import write_run_report

__all__ = ["write_run_report"]
