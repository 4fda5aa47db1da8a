"""Gin files in the words of batch_rl (Agarwal et al. 2020)."""

from pathlib import Path

import pytest

from runner import train
from tests.runner.compat.test_dopamine_gin import translated

OFFLINE = "import batch_rl.fixed_replay.run_experiment\nFixedReplayRunner.num_iterations = 7\n"
OFFLINE += "WrappedFixedReplayBuffer.batch_size = 5\n"
LOGGED = "import batch_rl.baselines.agents.dqn_agent\n"
ADAM = "{}.optimizer = @tf.train.AdamOptimizer()\ntf.train.AdamOptimizer.learning_rate = 0.5\n"
REM = "FixedReplayMultiHeadDQNAgent"
FROM_OFFLINE = {"Runner.num_iterations": 7, "ReplayBuffer.batch_size": 5}
FROM_OFFLINE |= {"OfflineData.num_buffers": 5}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            OFFLINE + "FixedReplayDQNAgent.gamma = 0.5",
            FROM_OFFLINE | {"DQNAgent.gamma": 0.5, "create_optimizer.name": "rmsprop"},
        ),
        (
            OFFLINE + "FixedReplayRainbowAgent.vmax = 5\ncreate_agent.agent_name = 'rainbow'",
            FROM_OFFLINE | {"RainbowAgent.vmax": 5},
        ),
        (
            OFFLINE + "FixedReplayQuantileAgent.num_atoms = 9",
            FROM_OFFLINE
            | {"QuantileAgent.num_atoms": 9, "QuantileAgent.epsilon_eval": 0.05}
            | {"create_optimizer.learning_rate": 5e-5},
        ),
        (
            f"{OFFLINE}{ADAM.format(REM)}{REM}.transform_strategy = 'STOCHASTIC'\n"
            f"{REM}.num_heads = 9",
            FROM_OFFLINE
            | {"create_agent.agent_name": "rem", "REMAgent.num_heads": 9}
            | {"create_optimizer.learning_rate": 0.5},
        ),
        (
            LOGGED + "LoggedDQNAgent.gamma = 0.5\nWrappedLoggedReplayBuffer.batch_size = 5",
            {"DQNAgent.gamma": 0.5, "ReplayBuffer.batch_size": 5, "Runner.keep_replay": True},
        ),
        (
            LOGGED + "RandomAgent.epsilon_eval = 0.001\nLoggedRunner.training_steps = 10",
            {"DQNAgent.epsilon_eval": 1, "DQNAgent.epsilon_train": 1, "Runner.training_steps": 10},
        ),
        (
            "import batch_rl.multi_head.quantile_agent\n"
            "batch_rl.multi_head.quantile_agent.QuantileAgent.kappa = 2",
            {"create_agent.agent_name": "quantile", "QuantileAgent.kappa": 2},
        ),
    ],
)
def test_what_a_file_means(text, expected):
    setting = translated(text)
    assert {name: setting(name) for name in expected} == expected


def test_later_bindings_may_use_either_vocabulary():
    bindings = ["FixedReplayQuantileAgent.kappa = 3", "QuantileAgent.cql_alpha = 1"]
    text = OFFLINE + "FixedReplayQuantileAgent.kappa = 2"
    setting = translated(text, *bindings, "OfflineData.num_buffers = 2")
    names = ("QuantileAgent.kappa", "QuantileAgent.cql_alpha", "OfflineData.num_buffers")
    assert list(map(setting, names)) == [3, 1, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("FixedReplayDQNAgent.gamma = 0.5", "Name the data with --replay_dir"),
        (f"{REM}.transform_strategy = 'IDENTITY'", "line 4: MultiHeadDQNAgent.transform_strategy"),
        ("import batch_rl.multi_head.multi_network_dqn_agent", "offline_rem.gin"),
        ("FixedReplayDQNAgent.replay_suffix = 3", "line 4: DQNAgent.replay_suffix is not among"),
    ],
)
def test_a_refusal_names_its_cause(line, message, capsys):
    Path("theirs.gin").write_text(OFFLINE + line)
    assert train.main(["--gin_files=theirs.gin", "--game=Pong"]) == 1
    assert message in capsys.readouterr().err
