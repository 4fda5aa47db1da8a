"""From many runs to curves and aggregate scores, with intervals."""

from runner.reporting import figures
from runner.reporting.report import Report, load_report
from runner.reporting.scores import (
    Estimate,
    aggregate,
    human_normalised,
    performance_profile,
    probability_of_improvement,
)

__all__ = [
    "Estimate",
    "Report",
    "aggregate",
    "figures",
    "human_normalised",
    "load_report",
    "performance_profile",
    "probability_of_improvement",
]
