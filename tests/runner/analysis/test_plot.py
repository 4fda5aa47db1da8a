from pathlib import Path

from matplotlib.figure import Figure

from runner.analysis import plot


def test_returns_are_joined_across_iterations_in_which_no_episode_ended(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    values = [None, -20, None, -18]
    returns = [{"iteration": i, "train_average_return": value} for i, value in enumerate(values)]
    plot.save(Path("plot.png"), "Pong", [], returns, {})
    assert figures[0].axes[0].lines[0].get_xydata().tolist() == [[1, -20], [3, -18]]
