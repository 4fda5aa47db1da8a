import collections

import numpy as np
import pytest

from replay.circular_replay_buffer import ReplayBuffer, ReplayElement
from replay.prioritized_replay_buffer import PrioritizedReplayBuffer
from tests.replay.model import as_tuples, filled

SHAPE = (84, 84)


def frame(value):
    return np.full(SHAPE, value, np.uint8)


def valid(buffer):
    return {i for i in range(-1, buffer.replay_capacity + 1) if buffer.is_valid_transition(i)}


@pytest.fixture(params=[False, True], ids=["dense", "compressed"])
def make(request):
    def create(stack_size, capacity, horizon=1, **options):
        return ReplayBuffer(
            SHAPE, stack_size, capacity, 2, horizon, 1.0, compress=request.param, **options
        )

    return create


def test_observation_shape_must_be_a_tuple():
    with pytest.raises(AssertionError):
        ReplayBuffer(84, 4, 10, 2)


def test_capacity_must_cover_stack_and_horizon(make):
    for stack_size, horizon in [(10, 1), (5, 10)]:
        with pytest.raises(ValueError, match="There is not enough capacity"):
            make(stack_size, 10, horizon)
    assert make(5, 10, 5).is_empty()


def test_first_add_is_padded(make):
    buffer = make(4, 5, terminal_dtype=np.int32)
    assert buffer.invalid_range.tolist() == [0, 0, 0, 0]
    assert (buffer._observation_shape, buffer._terminal_dtype) == (SHAPE, np.int32)
    buffer.add(frame(1), 0, 0, 0)
    assert (buffer.cursor(), buffer.add_count, buffer.is_full()) == (4, 4, False)
    assert buffer.invalid_range.tolist() == [3, 4, 0, 1, 2]
    buffer.add(frame(1), 0, 0, 0)
    assert (buffer.cursor(), buffer.is_full()) == (0, True)


def test_invalid_range_runs_from_horizon_before_to_stack_after(make):
    buffer = make(2, 20, 3)
    for _ in range(7):
        buffer.add(frame(1), 0, 0, 0)
    assert buffer.invalid_range.tolist() == [5, 6, 7, 8, 9]


def test_a_bad_add_changes_nothing(make):
    buffer = make(4, 10, extra_storage_types=[ReplayElement("extra", [2], np.int8)])
    with pytest.raises(ValueError, match="Add expects"):
        buffer.add(frame(0), 0, 0, 0)
    with pytest.raises(ValueError, match="extra has shape"):
        buffer._check_add_types(frame(0), 0, 0, 0, [1, 2, 3])
    with pytest.raises(ValueError, match="observation has shape"):
        buffer.add(frame(0), 0, 0, 0, [1, 2], final_observation=np.zeros(3))
    with pytest.raises(ValueError, match="could not convert"):
        buffer.add(frame(0), 0, "high", 0, [1, 2])
    assert buffer.is_empty()


def test_observation_stacks(make):
    buffer = make(4, 50)
    for t in range(11):
        buffer.add(frame(t), 0, 0, 0)
    np.testing.assert_array_equal(buffer.get_observation_stack(3), np.zeros((84, 84, 4)))
    np.testing.assert_array_equal(
        buffer.get_observation_stack(6), np.stack([frame(t) for t in range(4)], -1)
    )


@pytest.mark.parametrize(("strict", "expected"), [(False, {3, 4, 5}), (True, {3, 4})])
def test_valid_transitions(make, strict, expected):
    buffer = make(4, 10, strict_cursor=strict)
    for terminal in (0, 0, 1):
        buffer.add(frame(0), 0, 0, terminal)
    assert valid(buffer) == expected


def test_get_range(make):
    buffer, array = make(4, 10), np.arange(10)
    for start, end, message in [
        (2, 1, "end_index must be larger than start_index"),
        (-2, -1, "negative"),
        (10, 11, "capacity"),
        (1, 2, r"Index 1 has not been added\."),
    ]:
        with pytest.raises(AssertionError, match=message):
            buffer.get_range(array, start, end)
    for _ in range(10):
        buffer.add(frame(0), 0, 0, 0)
    assert buffer.get_range(array, 8, 12).tolist() == [8, 9, 0, 1]
    assert buffer.get_range(array, 2, 5).tolist() == [2, 3, 4]


def test_n_step_rewards_across_the_wrap(make):
    buffer = make(4, 10, 5)
    for t in range(50):
        buffer.add(frame(t), 0, 2.0, 0)
    assert buffer.sample_transition_batch(100).reward.tolist() == [10.0] * 100


def test_explicit_indices_and_any_nonzero_terminal(make):
    buffer = make(1, 10)
    for t in range(50):
        buffer.add(frame(t), 0, 0, t % 4)
    batch = buffer.sample_transition_batch(5, [1, 2, 3, 5, 8])
    assert batch.state.shape == (5, 84, 84, 1)
    assert batch.state[:, 0, 0, 0].tolist() == [41, 42, 43, 45, 48]
    assert batch.next_state[:, 0, 0, 0].tolist() == [42, 43, 44, 46, 49]
    assert batch.terminal.tolist() == [1, 1, 1, 1, 0]
    assert batch.indices.tolist() == [1, 2, 3, 5, 8]
    with pytest.raises(AssertionError):
        buffer.sample_transition_batch(2, np.array([1, 2, 3]))


def test_a_terminal_shortens_the_return(make):
    buffer = make(1, 10, 3, extra_storage_types=[ReplayElement("tag", (), np.int16)])
    for t in range(10):
        buffer.add(frame(t), 2 * t, t, t == 3, 100 + t)
    batch = buffer.sample_transition_batch(3, [2, 3, 4])
    assert " ".join(batch._fields) == (
        "state action reward next_state next_action next_reward terminal indices tag next_tag"
    )
    assert batch.action.tolist() == [4, 6, 8]
    assert batch.reward.tolist() == [5, 3, 15]
    assert batch.terminal.tolist() == [1, 1, 0]
    assert batch.next_action.tolist() == [8, 8, 14]
    assert batch.next_reward.tolist() == [4, 4, 7]
    assert (batch.tag.tolist(), batch.next_tag.tolist()) == ([102, 103, 104], [104, 104, 107])


def test_vector_actions_and_rewards():
    buffer = ReplayBuffer((1,), 1, 10, 1, 2, 0.5, action_shape=(2,), reward_shape=(2,))
    for t in range(3):
        buffer.add([t], [t, -t], [t + 1, 10], 0)
    batch = buffer.sample_transition_batch()
    assert (batch.reward.tolist(), batch.next_action.tolist()) == ([[2, 15]], [[2, -2]])


def test_nothing_to_sample(make):
    buffer = make(4, 10)
    buffer.add(frame(0), 0, 0, 0)
    with pytest.raises(RuntimeError):
        buffer.sample_transition_batch()


def test_a_timeout_bootstraps_from_its_own_last_frame(make):
    buffer = make(2, 20)
    buffer.add(frame(1), 0, 1, 0, final_observation=frame(2))
    buffer.add(frame(7), 0, 1, 0)
    batch = buffer.sample_transition_batch(20)
    assert {tuple(stack) for stack in batch.next_state[:, 0, 0]} == {(1, 2)}
    assert not batch.terminal.any()


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("buffer_type", [ReplayBuffer, PrioritizedReplayBuffer])
def test_agrees_with_a_naive_model(buffer_type, seed):
    case = filled(buffer_type, seed, compress=bool(seed % 2))
    for _ in range(25):
        for _ in range(case.rng.choice([1, 1, 2, 7, 200])):
            case.model.step(case.rng, case.buffer)
        case.assert_matches(case.buffer)
        if expected := case.model.transitions(case.size):
            assert set(case.buffer.sample_transition_batch(50).indices.tolist()) <= set(expected)


@pytest.mark.parametrize("seed", range(10))
def test_strict_cursor_rejects_exactly_the_invalid_range(seed):
    case = filled(ReplayBuffer, seed, strict_cursor=True)
    for _ in range(150):
        case.model.step(case.rng, case.buffer)
        expected = set(case.model.transitions(case.size)) - set(case.buffer.invalid_range.tolist())
        assert valid(case.buffer) == expected


@pytest.mark.parametrize("steps", [25, 400])
def test_terminal_and_other_transitions_are_drawn_equally_often(steps):
    case = filled(ReplayBuffer, 3, steps=steps, size=30)
    expected = case.model.transitions(case.size)
    assert any(following is None for *_, following in expected.values())
    counts = collections.Counter(
        case.buffer.sample_transition_batch(2000 * len(expected)).indices.tolist()
    )
    assert counts.keys() == expected.keys()
    np.testing.assert_allclose(list(counts.values()), 2000, atol=5 * 2000**0.5)


def test_a_last_frame_goes_through_a_subclass_s_truncate():
    class Doubling(ReplayBuffer):
        def truncate(self, final_observation, *, stream=0):
            super().truncate(2 * final_observation, stream=stream)

    buffer = Doubling((2,), 1, 8, 1)
    buffer.add(np.ones(2), 0, 0, 0, final_observation=np.full(2, 7))
    assert buffer.sample_transition_batch().next_state.ravel().tolist() == [14, 14]


def test_rows_written_before_an_error_are_counted():
    buffer = ReplayBuffer((2,), 2, 8, 1)
    with pytest.raises(OverflowError):
        buffer.add(np.ones(2), 0, 0, 0, final_observation=[300, 1])
    assert buffer.add_count == buffer.cursor() == 2


@pytest.mark.parametrize("seed", range(8))
def test_short_returns_and_their_discounts_equal_the_models(seed):
    case = filled(ReplayBuffer, seed, steps=150, short_returns=True)
    whole = case.model.transitions(case.size)
    expected = {slot: (*each, case.model.horizon) for slot, each in whole.items()}
    expected |= case.model.short_transitions(case.size)
    slots = [s for s in range(case.buffer.replay_capacity) if case.buffer.is_valid_transition(s)]
    assert slots == sorted(expected)
    batch = case.buffer.sample_transition_batch(len(slots), slots)
    assert as_tuples(batch) == [expected[slot][:4] for slot in slots]
    discounts = [0 if expected[slot][3] is None else 0.5 ** expected[slot][4] for slot in slots]
    assert batch.discount.tolist() == discounts
