"""Rewrites the statements of batch_rl's gin files (Agarwal et al. 2020) in Dopamine's words.

batch_rl's classes are Dopamine's TensorFlow ones, made to log their replay or to read a fixed one.
"""

import dataclasses
import re

from replay.errors import SettingError
from runner.config.gin_statements import Binding, Import, Reference, Statement

_PREFIX = re.compile(r"^(FixedReplay|Logged)(?=\w*(Agent|Runner)$)")
_RENAMED = {"QuantileAgent": "TFQuantileAgent", "RandomAgent": "DQNAgent"}
_BUFFER = re.compile(r"Wrapped(Fixed|Logged|LoggedPrioritized)ReplayBuffer")
_RANDOM = {"epsilon_fn": Reference("identity_epsilon"), "epsilon_train": 1.0, "epsilon_eval": 1.0}


def in_dopamines_words(statements: list[Statement]) -> list[Statement]:
    """The statements with batch_rl's names replaced, if any imports from it."""
    imports = [s for s in statements if isinstance(s, Import) and s.module.startswith("batch_rl.")]
    if not imports:
        return statements
    for each in imports:
        if "multi_network" in each.module:
            raise SettingError(
                f"{each.where}: {each.module} mixes separate networks, which no agent here does. "
                "offline_rem.gin mixes the heads of one."
            )
    owners = {s.owner.rsplit(".", 1)[-1] for s in statements if isinstance(s, Binding)}
    is_prioritized = any(owner.endswith(("RainbowAgent", "QuantileAgent")) for owner in owners)

    def rewritten(statement: Statement) -> Statement:
        if isinstance(statement, Import) and statement in imports:
            return dataclasses.replace(statement, module="dopamine.discrete_domains.run_experiment")
        if not isinstance(statement, Binding):
            return statement
        if statement.owner == "QuantileAgent" and statement.file not in {i.file for i in imports}:
            return statement  # Levodopa uses that name too.
        theirs = statement.owner.rsplit(".", 1)[-1]
        owner = _BUFFER.sub(f"Wrapped{'Prioritized' * is_prioritized}ReplayBuffer", theirs)
        owner = _PREFIX.sub("", owner)
        owner = _RENAMED.get(owner, owner)
        return statement if owner == theirs else dataclasses.replace(statement, owner=owner)

    def bind(owner: str, **values: object) -> list[Statement]:
        return [Binding(imports[0].where, None, "", owner, *item) for item in values.items()]

    first, last = [], []
    if any(".fixed_replay." in each.module for each in imports):
        first += bind("OfflineData", num_buffers=5)
    if any(re.fullmatch(r"Logged\w+Agent", owner) for owner in owners):
        first += bind("Runner", keep_replay=True)
    if "RandomAgent" in owners:  # That agent ignores its epsilon settings.
        last += bind("DQNAgent", **_RANDOM)
    return [*first, *map(rewritten, statements), *last]
