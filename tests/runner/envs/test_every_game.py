import pytest

from runner import train
from tests.helpers import stop_at, training_flags

TWO_PLAYERS = ("combat", "joust", "maze_craze", "warlords")
BINDINGS = ["Runner.num_iterations = 1", "Runner.training_steps = 200"]
BINDINGS += ["Runner.evaluation_steps = 0", "Runner.finish_episodes = False"]
BINDINGS += ["import tests.parts", "DQNAgent.network = @SmallNetwork"]
BINDINGS += ["ReplayBuffer.replay_capacity = 1000", "DQNAgent.min_replay_history = 190"]


@pytest.mark.slow
@pytest.mark.parametrize("game", ["breakout", "ms_pacman", "skiing", "video_pinball", "joust"])
def test_a_game_is_played_saved_and_resumed_or_refused(game, capsys):
    """benchmarks/long checks every game."""
    check_game(game, capsys)


def check_game(game, capsys):
    def run(folder):
        return train.main([*training_flags("dqn.gin", folder, BINDINGS), f"--game={game}"])

    if game in TWO_PLAYERS:
        assert run("unbroken") == 1
        assert "needs two players" in capsys.readouterr().err
        return
    with stop_at(120):
        run("stopped")
    assert run("stopped") == 0
    errors = capsys.readouterr().err
    assert "Resuming in iteration 0, at step 120." in errors
    assert "Warning" not in errors  # A resume checks the frame and the rewards that it replays.
