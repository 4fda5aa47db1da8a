"""MinAtar's games, against the original package where it is installed."""

import pickle
import types

import jax
import numpy as np
import pytest

from runner.envs.jax_envs import JaxEnvs
from runner.envs.minatar_lib import GAMES, MinAtar

NOOP, LEFT, UP, RIGHT, DOWN, FIRE = range(6)
KEY = jax.random.PRNGKey(0)


def test_the_protocol_tells_the_corrected_seaquest_from_the_ports():
    def protocol(game, corrected):
        return MinAtar(game, 0.1, False, corrected).describe()

    assert protocol("Seaquest", True) == protocol("Seaquest", False) | {"corrected_seaquest": True}
    assert "corrected_seaquest" not in protocol("Breakout", True)


@pytest.mark.slow
def test_seaquests_bullets_oxygen_and_speed_follow_the_original():
    env = MinAtar("Seaquest", 0.0, False)
    step, start = jax.jit(env.step), env.reset(KEY)[1]

    # The first bullet leaves by the left edge, and the second must still fly.
    state = start.replace(_e_bullets=start._e_bullets.at[:2].set([[0, 3, 0], [2, 4, 1]]))
    for _ in range(3):
        state = step(KEY, state, NOOP).state
    assert np.argwhere(state.observation[..., 4]).tolist() == [[4, 5]]

    last = step(KEY, start.replace(_oxygen=np.int32(0), _sub_y=np.int32(1)), NOOP)
    assert last.terminated and not last.final_observation[..., 7].any()

    state, intervals = start, []
    for _ in range(8):
        below = state.replace(_sub_y=np.int32(1), _surface=np.False_, _diver_count=np.int32(1))
        state = step(KEY, below, UP).state
        intervals.append(int(state._move_speed))
    assert intervals == [5, 4, 4, 3, 3, 2, 2, 2]


def towards(columns, rows=0):
    if rows:
        return DOWN if rows > 0 else UP
    return [NOOP, RIGHT, LEFT][np.sign(columns)]


def scripted_action(game, env, rng):
    """A player of the original `env` that makes progress, though it often dies."""
    if rng.random() < (0.05 if game in ("Breakout", "SpaceInvaders") else 0.25):
        return rng.integers(6)
    if game == "Asterix":
        gold = [
            (x - env.player_x, y - env.player_y) for x, y, _, g in filter(None, env.entities) if g
        ]
        return towards(*gold[0]) if gold else rng.integers(6)
    if game == "Breakout":
        return towards(2 * env.ball_x - env.last_x - env.pos)
    if game == "Seaquest":
        if any(y == env.sub_y for _, y, *_ in env.e_fish + env.e_subs) and not env.shot_timer:
            return FIRE
        if env.diver_count >= (6 if env.ramp_index == 1 else 1):
            return UP
        x, y, *_ = env.divers[0] if env.divers else (5, 4)
        return towards(x - env.sub_x, y - env.sub_y)
    if game == "SpaceInvaders":
        if env.e_bullet_map[6:, env.pos].any():
            return rng.choice([LEFT, RIGHT])
        columns = np.flatnonzero(env.alien_map.any(axis=0)) - env.pos
        return towards(min(columns + env.alien_dir, key=abs, default=0)) if env.shot_timer else FIRE
    return UP


def dealing(speeds):
    """A generator for the original Freeway that gives its cars these signed speeds."""
    return types.SimpleNamespace(
        randint=lambda *_: np.abs(speeds), rand=lambda _: 1.0 * (speeds > 0)
    )


def follow(game, saved, action, ours, rng):
    """The original after that step, under the first of its random draws that agrees with ours."""
    for _ in range(20_000):
        original = pickle.loads(saved)
        original.random = dealing(ours.state._cars[:, 3]) if game == "Freeway" else rng
        if original.act(action) != (ours.reward, ours.terminated):
            continue
        # What has just appeared in Seaquest may be hidden behind another of its kind.
        kinds = ("e_fish", "e_subs", "divers") if game == "Seaquest" and not ours.terminated else ()
        rows = ((getattr(original, kind), getattr(ours.state, f"_{kind}")) for kind in kinds)
        if (original.state() == ours.final_observation).all() and all(
            sorted(theirs) == sorted(row for row in own.tolist() if row[0] >= 0)
            for theirs, own in rows
        ):
            original.random = None
            return original
    pytest.fail(
        f"No draw makes the original agree with action {action} from {pickle.loads(saved).__dict__}"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "steps", "least_score", "least_difficulty"),
    [
        ("Asterix", 4_000, 30, 9),
        ("Breakout", 4_000, 60, 0),
        ("Freeway", 5_100, 20, 0),
        ("Seaquest", 4_000, 10, 7),
        ("SpaceInvaders", 14_000, 96, 4),
    ],
)
def test_long_games_are_the_originals_frame_for_frame(game, steps, least_score, least_difficulty):
    """After a death the player takes some steps back, and so gets far into the game."""
    minatar = pytest.importorskip("minatar")
    env, rng = MinAtar(game, 0.0, True), np.random.RandomState(0)
    step, player = jax.jit(env.step), np.random.default_rng(0)
    keys = np.array(jax.random.split(KEY, steps))
    line, deaths, best, hardest, longest = [], 0, 0, 0, 0
    for key in keys:
        if not line:
            frame, state = jax.device_get(env.reset(key))
            original = minatar.Environment(GAMES[game]).env
            original.random = dealing(state._cars[:, 3]) if game == "Freeway" else rng
            for _ in range(100):  # Breakout's ball starts on either side.
                original.reset()
                if (original.state() == frame).all():
                    break
            np.testing.assert_array_equal(original.state(), frame)
            original.random = None
            line = [(state, original, 0)]
        state, original, score = line[-1]
        action = np.int32(scripted_action(game, original, player))
        ours = jax.device_get(step(key, state, action))
        original = follow(game, pickle.dumps(original), action, ours, rng)
        line.append((ours.state, original, score + ours.reward))
        best, hardest = max(best, line[-1][2]), max(hardest, original.difficulty_ramp() or 0)
        longest = max(longest, len(line))
        if ours.terminated:
            deaths += 1
            back = 1 + int(4 / player.random() ** 0.7)
            line = [] if game == "Freeway" else line[:-back]
    assert best >= least_score and hardest >= least_difficulty and deaths >= 2


def random_games(game, actions, sticky, seed=0):
    """Observations [T + 1, N, ...], rewards and terminals [T, N], of actions [T, N]."""
    env = JaxEnvs(MinAtar(game, sticky, full_action_space=True), actions.shape[1])
    env.seed(np.random.SeedSequence(seed))
    first = env.reset()
    step, state = env.compiled()

    def take(state, row):
        outcome = step(state, row)
        return outcome.state, (outcome.frames, outcome.rewards, outcome.terminals)

    frames, rewards, terminals = jax.jit(lambda: jax.lax.scan(take, state, actions)[1])()
    return np.concatenate([first[None], frames]), np.array(rewards), np.array(terminals)


def original(game, sticky, seed):
    env = pytest.importorskip("minatar").Environment(GAMES[game], sticky)
    env.seed(seed)
    env.reset()
    return env


@pytest.mark.slow
@pytest.mark.parametrize("game", GAMES)
def test_random_play_of_minatar_has_the_originals_statistics(game):
    """Rewards, ends and what each channel shows, with sticky actions, over 24 streams a side."""
    # Going up more often, the chicken of Freeway gets across.
    chances = np.array([1, 1, 4 if game == "Freeway" else 1, 1, 1, 1])
    rng = np.random.default_rng(0)
    actions = rng.choice(6, (5_100, 24), p=chances / chances.sum()).astype(np.int32)
    frames, rewards, terminals = random_games(game, actions, 0.1)
    ours = np.dstack([rewards, terminals, frames[1:].sum(axis=(2, 3))]).mean(axis=0)
    theirs = np.zeros_like(ours)
    for stream, column in enumerate(actions.T):
        env = original(game, 0.1, stream)
        for action in column:
            reward, is_over = env.act(action)
            if is_over:
                env.reset()
            theirs[stream] += [reward, is_over, *env.state().sum(axis=(0, 1))]
    theirs /= len(actions)
    errors = np.sqrt((ours.var(axis=0) + theirs.var(axis=0)) / 23)
    assert (np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) <= 4 * errors + 1e-9).all()
