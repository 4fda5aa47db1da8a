"""Shows how an agent's features changed: the same replay states go through every checkpoint.

A second call analyses only the checkpoints that are new.

Example:
  python -m runner.coherence --checkpoint_dir=runs/rainbow/Pong/seed_0
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from agents.config.settings import Fraction, check
from replay.errors import SettingError, UserError
from runner import cli
from runner.analysis import saved_run, table
from runner.analysis.checkpoint_analysis import CheckpointAnalysis
from runner.analysis.results import Results
from runner.analysis.state_choice import DEFAULT_COUNT, StateChoice
from runner.output import console
from runner.runs.writing import writing_to

_SAMPLING_FLAGS = ("replay_dir", "run_number", "num_buffers", "replay_capacity")


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.text("checkpoint_dir", "A run, ours or Dopamine's, or a folder of runs.")
    values.text("out", "A folder for the results. Default: coherence, inside each run.")
    values.text(
        "replay_dir", "A run, a folder of shards or a dataset's root. Default: the run's own."
    )
    values.text("run_number", "The dataset's run. Default: what ends --checkpoint_dir, after a _.")
    values.text("states", "Another analysis's states.npz, to compare runs on the same states.")
    values.count("batch_size", "How many states.", default=DEFAULT_COUNT)
    values.count("checkpoint_every", "Analyse every so many iterations.", default=1)
    values.switch("residual_td", "Analyse features(s) - gamma * features(s').")
    flags.DEFINE_float("gamma", 0.99, "The discount of --residual_td.", 0, 1, values)
    values.count("num_buffers", "How many shards to draw the states from.", default=20)
    values.count("replay_capacity", "How many rows of each Dopamine shard to read.", default=50_000)
    values.text("agent_name", "For a Dopamine run whose weights do not tell, such as jax_quantile.")
    values.text("game", "For a Dopamine run: the game that it played.")
    values.gin()
    values.switch("debug_mode", "Use random states, and no replay.")
    values.count("seed", "Decides which states are drawn.", default=0, least=0)
    values.code()
    return values


def _analyse_all(options: flags.FlagValues) -> None:
    if not options.checkpoint_dir:
        raise SettingError("Name the run with --checkpoint_dir. See --help.")
    if options.states and options.debug_mode:
        raise SettingError("Give --states or --debug_mode, not both.")
    check("--gamma", options.gamma, Fraction)
    unused = [] if options.residual_td else ["gamma"]
    unused += _SAMPLING_FLAGS if options.states or options.debug_mode else ()
    for name in unused:
        if options[name].present:
            console.warn(f"--{name} has no effect with these flags.")

    top = cli.path(options.checkpoint_dir)
    runs = saved_run.find_runs(top)
    failed = []
    for run in runs:
        try:
            out = cli.path(options.out) / run.relative_to(top) if options.out else None
            _analyse(run, out, options)
        except UserError as error:
            if len(runs) == 1:
                raise
            console.say(f"Error: {error.message}")
            failed.append(str(run))
    if failed:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs were not analysed: {', '.join(failed)}."
        )


def _analyse(path: Path, out: Path | None, options: flags.FlagValues) -> None:
    console.say(f"Analysing {path}")
    if out is None:
        _require_writable(out := path / "coherence")
    run_flags = saved_run.RunFlags(
        options.agent_name, options.game, *cli.gin_inputs(options), options.seed, options.trust_code
    )
    run = saved_run.open_run(path, run_flags)

    if options.residual_td and run.gamma not in (None, options.gamma):
        console.warn(f"--gamma is {options.gamma}, and the run was trained with {run.gamma}.")

    choice = StateChoice(
        count=options.batch_size if options["batch_size"].present else None,
        file=cli.path(options.states) if options.states else None,
        random=options.debug_mode,
        replay_dir=cli.path(options.replay_dir) if options.replay_dir else None,
        run_number=options.run_number,
        num_buffers=options.num_buffers,
        replay_capacity=options.replay_capacity,
        seed=options.seed,
    )
    states = choice.states(out, run, residual=options.residual_td)

    gamma = options.gamma if options.residual_td else None
    results = Results(out, len(states), residual=options.residual_td)
    analysis = CheckpointAnalysis(run, states, results, gamma)
    basis = {"states": states.digest(), "gamma": gamma, "network": run.describe_network()}
    with writing_to(results.folder, f".{results.prefix}lock"):
        overrides = [*(options.gin_files or ()), *(options.gin_bindings or ())]
        results.begin(states, choice.source(run), basis, run.training_id(), overrides)
        table.show(analysis.run(options.checkpoint_every))
    print(f"The plot is {results.path('diagnostics.png')}")


def _require_writable(folder: Path) -> None:
    present = folder if folder.exists() else folder.parent
    if not os.access(present, os.W_OK):
        raise SettingError(f"Cannot write to {present}. Name a folder for the results with --out.")


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _analyse_all, arguments)


if __name__ == "__main__":
    sys.exit(main())
