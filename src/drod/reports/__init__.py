"""Pages, tables and figures from finished runs. Nothing here imports PyTorch or a run's plugins."""

from drod.reports.run import write_run_report
from drod.reports.study import report

__all__ = ["report", "write_run_report"]
