"""The presets have their sources' settings, and runs of their earlier versions keep their own."""

import gin
import pytest

from replay.disk import storage
from runner.loading import configuration
from runner.run_experiment import load_gin_configs
from runner.runs.run_directory import RunDirectory

NOOPS = "create_atari_environment.max_start_noops"
# Preset -> setting -> (the source's, the last release's).
CORRECTED = {
    "der.gin": {NOOPS: (4 * 29, 0), f"eval/{NOOPS}": (4 * 29, 29)},
    "DER.gin": {NOOPS: (29, 0), f"eval/{NOOPS}": (29, 29)},
    "btr.gin": {
        "PrioritizedReplayBuffer.priority_beta": (0.2, 0.0),
        "PrioritizedReplayBuffer.priority_epsilon": (1e-6, 1e-10),
        "ImpalaNetwork.first_cosine": (0, 1),
    },
    "dqn_redo.gin": {"ReDo.period": (4 * 1_000, 1_000), "ReDo.batch_size": (256, 64)},
    "dqn_resets.gin": {"create_optimizer.count_per": ("layer", "optimizer")},
    "demo.gin": {
        "create_runner.schedule": ("continuous_train_and_eval", "continuous_train"),
        "Runner.evaluation_episodes": (10, None),
    },
    "pqn.gin": {"PQNAgent.epsilon_eval": (0, 0.001)},
}
ADDED = ("ImpalaNetwork.first_cosine", "create_optimizer.count_per")


def bound(name):
    owner, parameter = name.rsplit(".", 1)
    return gin.get_bindings(owner)[parameter]


@pytest.mark.parametrize(("preset", "settings"), CORRECTED.items())
def test_a_corrected_preset(preset, settings, tmp_path):
    if preset == "DER.gin":
        (tmp_path / preset).write_text(
            "import dopamine.labs.atari_100k.eval_run_experiment\nAtari100kRainbowAgent.seed = 0"
        )
    load_gin_configs(preset)
    assert {name: bound(name) for name in settings} == {n: v[0] for n, v in settings.items()}

    stored = {name: repr(then) for name, (_, then) in settings.items() if name not in ADDED}
    stored |= {"ImpalaNetwork.width": "2", "create_optimizer.name": "'adam'"}
    spaces = {"num_actions": 6, "observation_shape": [84, 84, 1], "observation_dtype": "uint8"}
    description = {"protocol": {"game": "Pong", "rom_md5": ""}, "spaces": spaces, "imports": {}}
    storage.save_json(tmp_path / "run.json", description | {"settings": stored})
    configuration.keep_stored_settings(RunDirectory(tmp_path))
    assert {name: bound(name) for name in settings} == {n: v[1] for n, v in settings.items()}
