"""A naive replay: lists of episodes, with none of the buffer's index arithmetic."""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Episode:
    first_row: int
    frames: list = dataclasses.field(default_factory=list)
    actions: list = dataclasses.field(default_factory=list)
    rewards: list = dataclasses.field(default_factory=list)
    ending: str | None = None


class NaiveReplay:
    """Frames are positive integers, each used once."""

    def __init__(self, stack_size, horizon, gamma, num_streams):
        self.stack_size, self.horizon, self.gamma = stack_size, horizon, gamma
        self.streams = [[] for _ in range(num_streams)]
        self._frame = 0

    def rows(self, stream):
        episodes = self.streams[stream]
        return episodes[-1].first_row + len(episodes[-1].frames) if episodes else 0

    def step(self, rng, buffer, *, end_chance=0.2):
        """Adds one random step to the model and to `buffer`."""
        stream = int(rng.integers(len(self.streams)))
        frame, *record, final = self.extend(rng, stream, end_chance)
        final = np.full(2, final) if final else None
        buffer.add(np.full(2, frame), *record, final_observation=final, stream=stream)

    def extend(self, rng, stream, end_chance):
        """A random step: its frame, action, reward and terminal flag, and its final frame or 0."""
        episodes = self.streams[stream]
        if not episodes or episodes[-1].ending:
            episodes.append(Episode(self.rows(stream) + self.stack_size - 1))
        episode = episodes[-1]
        episode.frames.append(self._new_frame())
        episode.actions.append(int(rng.integers(5)))
        episode.rewards.append(float(rng.integers(-3, 4)))
        record = (episode.frames[-1], episode.actions[-1], episode.rewards[-1])
        final = 0
        if rng.random() < end_chance:
            episode.ending = str(rng.choice(["terminal", "truncated"]))
        if episode.ending == "truncated":
            episode.frames.append(final := self._new_frame())
        return *record, episode.ending == "terminal", final

    def transitions(self, ring_size=10**9):
        """Slot -> (state, action, return, next state or None if terminal)."""
        found = {}
        for stream, episodes in enumerate(self.streams):
            oldest = self.rows(stream) - ring_size
            for episode in episodes:
                for t, action in enumerate(episode.actions):
                    row = episode.first_row + t
                    has_next = t + self.horizon < len(episode.frames)
                    if row - self.stack_size + 1 < oldest or not (
                        has_next or episode.ending == "terminal"
                    ):
                        continue
                    rewards = episode.rewards[t : t + self.horizon]
                    total = sum(self.gamma**j * reward for j, reward in enumerate(rewards))
                    following = self._stack(episode, t + self.horizon) if has_next else None
                    slot = stream * ring_size + row % ring_size
                    found[slot] = (self._stack(episode, t), action, total, following)
        return found

    def short_transitions(self, ring_size=10**9):
        """As `transitions`, for the steps that a truncation follows within n. Adds their n."""
        found = {}
        for stream, episodes in enumerate(self.streams):
            for episode in (each for each in episodes if each.ending == "truncated"):
                length = len(episode.actions)
                for t in range(max(length - self.horizon + 1, 0), length):
                    row = episode.first_row + t
                    if row - self.stack_size + 1 >= self.rows(stream) - ring_size:
                        total = sum(self.gamma**j * r for j, r in enumerate(episode.rewards[t:]))
                        states = self._stack(episode, t), self._stack(episode, length)
                        transition = (states[0], episode.actions[t], total, states[1], length - t)
                        found[stream * ring_size + row % ring_size] = transition
        return found

    def windows(self, ring_size, length):
        """Slot -> each step within `length` and the episode: (action, next state or None)."""
        found = {}
        for stream, episodes in enumerate(self.streams):
            for episode in episodes:
                steps = [
                    (action, self._stack(episode, t + 1) if t + 1 < len(episode.frames) else None)
                    for t, action in enumerate(episode.actions)
                ]
                if not episode.ending:  # What its newest step led to is not stored yet.
                    steps.pop()
                for t in range(len(steps)):
                    slot = stream * ring_size + (episode.first_row + t) % ring_size
                    found[slot] = steps[t : t + length]
        return found

    def _stack(self, episode, t):
        return tuple(([0] * self.stack_size + episode.frames[: t + 1])[-self.stack_size :])

    def _new_frame(self):
        self._frame += 1
        return self._frame


def as_tuples(batch):
    """A batch in the model's terms. With gamma 0.5 the returns are exact."""
    return [
        (
            tuple(state[0].tolist()),
            int(action),
            float(reward),
            None if terminal else tuple(following[0].tolist()),
        )
        for state, action, reward, following, terminal in zip(
            batch.state, batch.action, batch.reward, batch.next_state, batch.terminal, strict=True
        )
    ]


def filled(buffer_type, seed, *, steps=0, **options):
    """A buffer of random dimensions, its model, and the generator that feeds them."""
    rng = np.random.default_rng(seed)
    stack_size, horizon, streams = (int(rng.integers(1, 5)) for _ in range(3))
    size = options.pop("size", None) or int(rng.integers(stack_size + horizon, 45))

    def create():
        dimensions = ((2,), stack_size, size * streams, 8, horizon, 0.5)
        return buffer_type(
            *dimensions, observation_dtype=np.int32, num_streams=streams, seed=seed, **options
        )

    buffer, model = create(), NaiveReplay(stack_size, horizon, 0.5, streams)
    for _ in range(steps):
        model.step(rng, buffer)
    return Case(buffer, model, rng, size, create)


@dataclasses.dataclass
class Case:
    buffer: object
    model: NaiveReplay
    rng: np.random.Generator
    size: int
    create: object

    def assert_matches(self, buffer):
        expected = self.model.transitions(self.size)
        slots = [slot for slot in range(buffer.replay_capacity) if buffer.is_valid_transition(slot)]
        assert slots == sorted(expected)
        assert buffer.count_transitions() == len(expected)
        if slots:
            batch = buffer.sample_transition_batch(len(slots), slots)
            assert as_tuples(batch) == [expected[slot] for slot in slots]
