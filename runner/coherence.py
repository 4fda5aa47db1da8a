"""Shows how an agent's features changed: the same replay states go through every checkpoint.

A second call analyses only the checkpoints that are new.

Example:
  python -m runner.coherence --checkpoint_dir=runs/rainbow/Pong/seed_0
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from replay.errors import DamagedFileError, MissingFileError, SettingError, UserError
from replay.storage import Tree
from runner import cli, console
from runner.analysis import replay_folder, states, subjects, table
from runner.analysis.results import Results
from runner.analysis.states import States
from runner.analysis.study import Study
from runner.analysis.subjects import Subject
from runner.run_directory import writing_to

_SAMPLING_FLAGS = ("replay_dir", "run_number", "num_buffers", "replay_capacity")


def _flags() -> flags.FlagValues:
    values = cli.Flags()
    values.text("checkpoint_dir", "A run, ours or Dopamine's, or a folder of runs.")
    values.text(
        "replay_dir", "A run, a folder of shards or a dataset's root. Default: the run's own."
    )
    values.text("run_number", "The dataset's run. Default: what ends --checkpoint_dir, after a _.")
    values.text("states", "Another analysis's states.npz, to compare runs on the same states.")
    values.count("batch_size", "How many states.", default=2048)
    values.count("checkpoint_every", "Analyse every so many iterations.", default=1)
    values.switch("residual_td", "Analyse features(s) - gamma * features(s').")
    flags.DEFINE_float("gamma", 0.99, "The discount of --residual_td.", 0, 1, values)
    values.count("num_buffers", "How many shards to draw the states from.", default=20)
    values.count("replay_capacity", "How many rows of each Dopamine shard to read.", default=50_000)
    values.text(
        "agent_name", "For a Dopamine run whose weights do not tell: jax_dqn or jax_rainbow."
    )
    values.text("game", "For a Dopamine run: the game that it played.")
    values.gin()
    values.switch("debug_mode", "Use random states, and no replay.")
    values.count("seed", "Decides which states are drawn.", default=0, least=0)
    return values


def _analyse_all(options: flags.FlagValues) -> None:
    if not options.checkpoint_dir:
        raise SettingError("Name the run with --checkpoint_dir. See --help.")
    if options.states and options.debug_mode:
        raise SettingError("Give --states or --debug_mode, not both.")
    unused = [*_SAMPLING_FLAGS] if options.states or options.debug_mode else []
    for name in unused + ["gamma"] * (not options.residual_td):
        if options[name].present:
            console.warn(f"--{name} has no effect with these flags.")

    runs = subjects.find_runs(cli.path(options.checkpoint_dir))
    failed = []
    for run in runs:
        try:
            _analyse(run, options)
        except UserError as error:
            if len(runs) == 1:
                raise
            console.say(f"Error: {error.message}")
            failed.append(str(run))
    if failed:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs were not analysed: {', '.join(failed)}."
        )


def _analyse(run: Path, options: flags.FlagValues) -> None:
    console.say(f"Analysing {run}")
    hints = subjects.Hints(options.agent_name, options.game, *cli.gin_inputs(options), options.seed)
    subject = subjects.open_run(run, hints)

    # A live run's replay moves on, so the states drawn by the first call are kept.
    source = _source(options)
    saved = _saved_states(Results(run, options.batch_size, residual=options.residual_td), source)
    chosen = saved or _with_size(_new_states(subject, options), options)

    gamma = options.gamma if options.residual_td else None
    basis = {"states": chosen.digest(), "gamma": gamma, "network": _describe_network(subject)}
    results = Results(run, len(chosen), residual=options.residual_td)
    with writing_to(results.folder, f".{results.prefix}lock"):
        results.begin(chosen, source, basis, states_are_saved=saved is not None)
        table.show(Study(subject, chosen, results, gamma).run(options.checkpoint_every))
    print(f"The plot is {results.path('diagnostics.png')}")


def _source(options: flags.FlagValues) -> Tree:
    if options.states:
        return {"states": str(cli.path(options.states).resolve())}
    if options.debug_mode:
        return {"debug_mode": True, "seed": options.seed}
    source = {name: options[name].value for name in (*_SAMPLING_FLAGS, "seed")}
    return source | {
        "replay_dir": options.replay_dir and str(cli.path(options.replay_dir).resolve())
    }


def _saved_states(results: Results, source: Tree) -> States | None:
    if "states" in source or results.settings().get("source") != source:
        return None
    try:
        return states.load(results.path("states.npz"))
    except (DamagedFileError, MissingFileError):
        console.warn(f"{results.path('states.npz')} is damaged or gone, so states are drawn again.")
        return None


def _new_states(subject: Subject, options: flags.FlagValues) -> States:
    if options.states:
        given = states.load(cli.path(options.states))
        given.require_fit(subject.agent, subject.game, cli.path(options.states))
        return given
    if options.debug_mode:
        return states.random_states(subject.agent, options.batch_size, options.seed)

    path = cli.path(options.replay_dir) if options.replay_dir else subject.root
    run_number = options.run_number or subject.root.resolve().name.rsplit("_", 1)[-1]
    choice = replay_folder.choose(path, subject.game, run_number)
    console.say(f"Drawing states from {choice.folder}")
    return states.sample(
        choice,
        subject.agent,
        subject.game,
        count=options.batch_size,
        num_buffers=options.num_buffers,
        replay_capacity=options.replay_capacity,
        seed=options.seed,
    )


def _with_size(available: States, options: flags.FlagValues) -> States:
    """An explicit --batch_size must be met. The default yields to what there is."""
    if not options["batch_size"].present:
        if len(available) != options.batch_size:
            console.say(f"Using all {len(available):,} states that there are.")
        return available
    if len(available) < options.batch_size:
        raise SettingError(
            f"--batch_size is {options.batch_size:,}, and there are only {len(available):,} "
            "states. Lower it, or read more with --num_buffers and --replay_capacity."
        )
    return available.first(options.batch_size)


def _describe_network(subject: Subject) -> Tree:
    """Its settings can change the features of the same weights, as input bounds do."""
    network = subject.agent.learner.network
    fields = {name: getattr(network, name) for name in network.__dataclass_fields__}
    plain = {
        n: str(v) for n, v in fields.items() if isinstance(v, int | float | str | tuple | list)
    }
    return {"class": type(network).__name__, **plain}


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.run(__doc__, _flags(), _analyse_all, arguments)


if __name__ == "__main__":
    sys.exit(main())
