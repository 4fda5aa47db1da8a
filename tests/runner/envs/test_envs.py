import itertools

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from replay.errors import SettingError
from runner import coherence, evaluate, sweep, train
from runner.envs import SerialVectorEnv, stacked_atari_environment
from runner.envs.atari_lib import create_atari_environment
from runner.envs.factory import EnvFactory
from runner.envs.game_names import game_named
from runner.envs.host.resumable import ResumableEnv
from runner.envs.vector import episode_ends
from tests.helpers import training_flags

# To resize by area is to make each pixel the mean of the area that it covers.
ROWS, COLUMNS = (np.eye(n).repeat(84, axis=0).reshape(84, n, n).mean(axis=1) for n in (210, 160))


@pytest.mark.parametrize("frame_skip", [1, 4])
def test_frames_and_rewards_follow_the_protocol_on_the_bare_emulator(frame_skip):
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", 7)
    ale.setFloat("repeat_action_probability", 0.25)
    ale.loadROM(ale_py.roms.get_rom_path("ms_pacman"))
    ale.reset_game()
    env = create_atari_environment("MsPacman", frame_skip=frame_skip)
    frame, _ = env.reset(seed=7)
    assert (frame.shape, frame.dtype, env.action_space.n) == ((84, 84, 1), np.uint8, 9)

    total, distinct = 0, set()
    for action in np.random.default_rng(0).integers(9, size=400 // frame_skip):
        screens, expected_reward = [], 0
        for _ in range(frame_skip):
            expected_reward += ale.act(ale.getMinimalActionSet()[action])
            screens.append(ale.getScreenGrayscale())
        frame, reward, *_ = env.step(action)
        assert reward == expected_reward
        assert np.abs(frame[..., 0] - ROWS @ np.max(screens[-2:], axis=0) @ COLUMNS.T).max() <= 0.51
        total += reward
        distinct.add(frame.tobytes())
    assert total >= 10  # Raw, not clipped.
    assert len(distinct) > 20


def test_it_is_a_gymnasium_environment():
    check_env(create_atari_environment("Pong"), skip_render_check=True)


def test_game_names():
    for name in ("MsPacman", "ms_pacman", "ms-pacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4"):
        assert game_named(name) == "MsPacman"
    with pytest.raises(AssertionError):
        create_atari_environment()
    with pytest.raises(SettingError, match="Did you mean Breakout"):
        create_atari_environment("Brekout")
    with pytest.raises(SettingError, match="two players"):
        create_atari_environment("Combat")


@pytest.mark.parametrize(
    ("on_life_loss", "expected"), [(False, [False]), (True, [True] * 4 + [False])]
)
def test_a_lost_life_is_terminal_only_if_asked_and_the_game_goes_on(on_life_loss, expected):
    env = create_atari_environment("Breakout", terminal_on_life_loss=on_life_loss)
    env.reset(seed=0)
    continues = []
    while not continues or continues[-1]:
        *_, done, _, info = env.step(1)
        continues += [info["game_continues"]] * done
    assert (continues, info["lives"]) == (expected, 0)


@pytest.mark.parametrize(("noops", "varies"), [(0, False), (30, True)])
def test_start_noops(noops, varies):
    env = create_atari_environment("Seaquest", sticky_actions=False, max_start_noops=noops)
    env.reset(seed=0)
    starts = {env.reset()[0].tobytes() for _ in range(6)}
    assert (len(starts) > 2) == varies


def test_stacked_environment():
    env = stacked_atari_environment("pong")
    first, _ = env.reset(seed=0)
    second, reward, *_ = env.step(0)
    assert (first.shape, first.dtype, type(reward)) == ((84, 84, 4), np.uint8, np.float32)
    assert second in env.observation_space
    assert not first[..., :3].any()
    np.testing.assert_array_equal(second[..., :3], first[..., 1:])


def test_serial_vector_env_keeps_masked_environments_and_reports_truncation():
    env = SerialVectorEnv([gymnasium.make("CartPole-v1", max_episode_steps=n) for n in (1, 9)])
    env.reset()
    observations, rewards, dones, infos = env.step([0, 0])
    assert (list(rewards), list(dones)) == ([1, 1], [False, False])
    assert [bool(info.get("needs_reset")) for info in infos] == [True, False]
    after = env.reset([False, True])
    assert not np.array_equal(after[0], observations[0])
    assert np.array_equal(after[1], observations[1])


def random_play(env, rng, rounds):
    """Episodes are also cut at random, so that the histories differ in length."""
    frames = []
    for _ in range(rounds):
        observations, rewards, dones, infos = env.step(rng.integers(4, size=env.num_envs))
        ended = episode_ends(dones, infos)[0] | (rng.random(env.num_envs) < 0.02)
        frames.append(
            (np.array(env.reset(~ended) if ended.any() else observations).tobytes(), rewards)
        )
    return frames


@pytest.mark.parametrize("game", ["Qbert", "Breakout"])
def test_restored_emulators_go_on_as_the_saved_ones(game):
    factory = EnvFactory(
        lambda: create_atari_environment(game, terminal_on_life_loss=True, max_start_noops=5)
    )
    saved, restored = (ResumableEnv(factory.vector(3)._env, reseed_after=120) for _ in range(2))
    saved.seed(np.random.SeedSequence(1))
    saved.reset()
    first_seeds = [history.seed for history in saved.logs]
    random_play(saved, np.random.default_rng(0), 250)
    assert len({len(history.actions) for history in saved.logs}) == 3
    assert any(history.restarts for history in saved.logs)
    assert all(abs(a - b) > 100 for a, b in itertools.combinations(first_seeds, 2))

    assert restored.restore(saved.state(), lambda _: None) is not None
    assert random_play(restored, np.random.default_rng(1), 100) == random_play(
        saved, np.random.default_rng(1), 100
    )


def test_other_spaces_are_adapted_or_refused():
    assert EnvFactory(lambda: gymnasium.make("FrozenLake-v1")).observation_space.shape == (16,)
    assert EnvFactory(lambda: gymnasium.make("Pendulum-v1")).action_space.high == 2
    switches = gymnasium.spaces.MultiBinary(2)
    with pytest.raises(SettingError, match="discrete actions or a Box"):
        EnvFactory(
            lambda: gymnasium.wrappers.TransformAction(gymnasium.make("CartPole-v1"), sum, switches)
        )


@pytest.mark.parametrize(
    ("name", "settings", "fix"),
    [
        ("PongNoFrameskip-v4", {}, "sticky_actions = False"),
        ("PongDeterministic-v4", {}, "sticky_actions = False"),
        ("PongNoFrameskip-v0", {"sticky_actions": False}, "sticky_actions = True"),
        ("ALE/Pong-v5", {"sticky_actions": False}, "sticky_actions = True"),
        ("ALE/Pong-v5", {"frame_skip": 2}, "frame_skip = 4"),
        ("SpaceInvadersDeterministic-v0", {}, "frame_skip = 3"),
        ("Pong-v0", {}, "2 to 4 frames"),
        ("pong-v4", {"sticky_actions": False}, "2 to 4 frames"),
        ("PongNoFrameskip-v3", {}, "no version 3"),
    ],
)
def test_a_name_that_states_another_protocol_is_refused(name, settings, fix):
    with pytest.raises(SettingError, match=fix):
        create_atari_environment(name, **settings)


def test_a_name_that_states_the_protocol_in_force_is_taken():
    assert not create_atari_environment("PongNoFrameskip-v4", False).protocol.sticky_actions
    assert create_atari_environment("ALE/Pong-v5").protocol.game == "Pong"
    with pytest.raises(SettingError, match="sticky"):
        stacked_atari_environment("PongNoFrameskip-v4")


def test_every_command_refuses_a_name_that_states_another_protocol(capsys):
    small = ["import tests.parts", "DQNAgent.network = @SmallNetwork", "Runner.num_iterations = 0"]
    flags, name = training_flags("dqn.gin", "run", small), "PongNoFrameskip-v4"
    assert train.main(flags) == 0
    assert train.main([*flags, f"--game={name}"]) == 1
    assert sweep.main([*flags, f"--games={name}", "--dry_run"]) == 1
    assert evaluate.main(["--checkpoint_dir=run", f"--game={name}"]) == 1
    assert coherence.main(["--checkpoint_dir=run", f"--game={name}"]) == 1
    assert capsys.readouterr().err.count(f"{name} means sticky_actions = False") == 4
    assert sweep.main([*flags, "--games=pong,ALE/Pong-v5", "--dry_run"]) == 0
    assert " of 1 run to be" in capsys.readouterr().err


class Given(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space=None, reset=None, step=None):
        self.observation_space = space or spaces.Box(0, 9, (2, 3), np.uint8)
        frame = np.ones((2, 3), np.uint8)
        self.reset = lambda **_: (frame, {}) if reset is None else reset
        self.step = lambda _: (frame, *(step or (0, False, False, {})))


def first_step(**given):
    env = EnvFactory(lambda: Given(**given)).vector(2)
    env.reset()
    return env.step([0, 0])


def test_a_reward_and_flags_of_one_element_are_scalars():
    _, rewards, dones, _ = first_step(step=(np.array([0.5]), np.array([True]), [False], {}))
    assert (np.array(rewards).tolist(), np.array(dones).tolist()) == ([0.5] * 2, [True] * 2)
    assert not first_step(step=(0, False, [False], {}))[3][0].get("needs_reset")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"step": (np.zeros(2), False, False, {})}, "reward is array"),
        ({"step": (None, False, False, {})}, "reward is None"),
        ({"step": (0, False, {})}, "terminated, truncated, info"),
        ({"reset": np.ones((2, 3), np.uint8)}, "reset must return"),
        ({"reset": (np.ones((3, 2), np.uint8), {})}, r"shape \(3, 2\)"),
        ({"reset": (np.full((2, 3), 0.5), {})}, "uint8 cannot hold"),
        ({"space": spaces.Sequence(spaces.Discrete(2))}, "fixed size"),
        ({"space": spaces.Dict(a=spaces.Graph(spaces.Discrete(2), None))}, "fixed size"),
    ],
)
def test_an_environment_that_breaks_gymnasiums_contract_is_refused(given, message):
    with pytest.raises(SettingError, match=message):
        first_step(**given)
