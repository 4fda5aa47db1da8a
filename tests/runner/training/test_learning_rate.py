"""No run trains on at a learning rate of 0."""

from pathlib import Path

import numpy as np
import pytest

from replay.errors import SettingError
from runner import train
from runner.run_experiment import create_fork, load_agent
from tests.helpers import cartpole_flags, snapshot, train_cartpole

# Updates start after step 40 and come every 4 steps, so two iterations of 100 steps make 40.
ANNEALED = ["create_optimizer.anneal_end = 40", "Runner.finish_episodes = False"]


def test_an_annealed_run_is_extended_or_forked_only_with_a_rate_to_go_on_with(capsys):
    def head():
        return load_agent("run").weights()["head"]["kernel"]

    train_cartpole("run", *ANNEALED, "Runner.num_iterations = 2")
    before, annealed = snapshot("run"), head()
    for more in ([], ["--dry_run"]):
        assert train.main([*cartpole_flags("run", *ANNEALED), *more]) == 1
        error = capsys.readouterr().err
        assert "is 0 from update 40" in error and "about update 65" in error
    with pytest.raises(SettingError, match="is 0 from update 40"):
        create_fork("run", 1, "fork", "Runner.num_iterations = 3")
    assert snapshot("run") == before

    train_cartpole("run", *ANNEALED, "create_optimizer.rate_after_annealing = 1e-4")
    assert not np.array_equal(head(), annealed)


@pytest.mark.parametrize("scope", ["", "own/"])
def test_a_new_run_that_outlasts_its_annealing_is_refused(scope, capsys):
    bindings = [f"DQNAgent.optimizer = @{scope}create_optimizer", f"{scope}{ANNEALED[0]}"]
    assert train.main(cartpole_flags("run", *bindings)) == 1
    assert f"Bind {scope}create_optimizer.rate_after_annealing" in capsys.readouterr().err
    assert not Path("run").exists()
