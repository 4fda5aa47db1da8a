"""From many runs to curves and aggregate scores, with intervals."""

from runner.reporting import figures
from runner.reporting.report import Report, load_report
from runner.reporting.runs_csv import run_table
from runner.reporting.scores import (
    Estimate,
    aggregate,
    atari5_median,
    human_normalised,
    performance_profile,
    probability_of_improvement,
)

__all__ = [
    "Estimate",
    "Report",
    "aggregate",
    "atari5_median",
    "figures",
    "human_normalised",
    "load_report",
    "performance_profile",
    "probability_of_improvement",
    "run_table",
]
