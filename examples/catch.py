"""An environment: move a paddle under a falling ball.

It resumes exactly because all its randomness comes from `self.np_random`, which `reset` seeds.
"""

from typing import Any

import gin
import gymnasium
import numpy as np


@gin.configurable
class Catch(gymnasium.Env):
    def __init__(self, rows: int = 10, columns: int = 5) -> None:
        self.rows, self.columns = rows, columns
        self.observation_space = gymnasium.spaces.Box(0, 1, (rows, columns), np.float32)
        self.action_space = gymnasium.spaces.Discrete(3)  # Left, stay, right.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.ball_row, self.ball_column = 0, self.np_random.integers(self.columns)
        self.paddle = self.columns // 2
        return self.board(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle = np.clip(self.paddle + action - 1, 0, self.columns - 1)
        self.ball_row += 1
        has_landed = self.ball_row == self.rows - 1
        reward = (1.0 if self.paddle == self.ball_column else -1.0) if has_landed else 0.0
        return self.board(), reward, has_landed, False, {}

    def board(self) -> np.ndarray:
        board = np.zeros((self.rows, self.columns), np.float32)
        board[self.ball_row, self.ball_column] = board[-1, self.paddle] = 1
        return board
