"""The diagnoses of all checkpoints as rows: for the CSV, the plot and the terminal."""

import csv
import io
import math

import rich.box
import rich.console
import rich.table

from replay.disk.storage import Tree
from runner.analysis import measures
from runner.analysis.feature_analysis import Diagnosis

# The column that flags the checkpoints where a caveat applies, and what to tell the user.
CAVEATS = {
    "rank_counts_rounding": (
        "the rank counts singular values that are small enough to be float32 rounding. "
        "The relative rank does not"
    ),
    "one_state_dominates": (
        "one state has a direction to itself, which pins the effective dimension at n. "
        "The leverage quantiles say more"
    ),
    "collapsed": "the features are all zero, so coherence and the norms mean nothing",
}
_SHOWN = {
    "iteration": "iteration",
    "train_average_return": "return",
    "coherence": "coherence",
    "effective_dimension": "eff. dim.",
    "rank": "rank",
    "srank": "srank",
    "dormant_ratio_0.1": "dormant",
    "plasticity": "plast.",
}
_MOST_ROWS_SHOWN = 11


def rows(diagnoses: dict[int, Diagnosis], returns: list[Tree], method: Tree | None) -> list[Tree]:
    """A row for each checkpoint, all with the same keys. NaN is for what is not known.

    Plasticity counts only if it was measured by `method`.
    """
    by_iteration = {row["iteration"]: row for row in returns}
    table, previous_actions = [], None
    for iteration, diagnosis in diagnoses.items():
        row: Tree = {"iteration": iteration}
        for name in ("train_average_return", "eval_average_return"):
            row[name] = by_iteration.get(iteration, {}).get(name)
        row |= {"coherence": None} | diagnosis.measures | {"policy_change": None}
        if diagnosis.greedy_actions is not None:
            if previous_actions is not None:
                row["policy_change"] = measures.policy_change(
                    diagnosis.greedy_actions, previous_actions
                )
            previous_actions = diagnosis.greedy_actions
            row |= diagnosis.caveats
        if method and diagnosis.plasticity.get("method") == method:
            row |= diagnosis.plasticity["measures"]
        table.append(row)
    names = max(table, key=len)  # A checkpoint with a problem lacks the measures.
    return [
        {name: math.nan if row.get(name) is None else row[name] for name in names} for row in table
    ]


def as_csv(table: list[Tree]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, table[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(table)
    return text.getvalue()


def show(table: list[Tree]) -> None:
    """Prints a few rows, evenly spaced, from the first to the last."""
    last = len(table) - 1
    picks = sorted({round(k * last / (_MOST_ROWS_SHOWN - 1)) for k in range(_MOST_ROWS_SHOWN)})
    shown = {n: title for n, title in _SHOWN.items() if n != "plasticity" or n in table[0]}
    columns = [rich.table.Column(title, justify="right") for title in shown.values()]
    view = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, show_edge=False)
    for pick in picks:
        values = (table[pick].get(name, math.nan) for name in shown)
        view.add_row(
            *(
                "-" if math.isnan(v) else f"{v:.0f}" if abs(v) >= 1000 else f"{v:.3g}"
                for v in values
            )
        )
    rich.console.Console().print(view)
