import random

import numpy as np
import pytest
import torch

from edgespec_engines.states.checkpoints import STRIDE, Checkpoints
from edgespec_engines.states.closed_form import ClosedForm
from edgespec_engines.states.recurrence import Scan
from edgespec_engines.states.walk import Move, Step, Walk, route

END = 2


def walk_of(parents, num_trunk_steps):
    return Walk([], [Step(parent, row) for row, parent in enumerate(parents)], num_trunk_steps)


@pytest.mark.parametrize("seed", range(20))
def test_a_route_takes_each_step_from_its_parent_s_state(seed):
    rng = random.Random(seed)
    num_trunk_steps = rng.randrange(3)
    parents = [*range(-1, num_trunk_steps - 1)]
    for index in range(num_trunk_steps, 30):
        parents.append(rng.randrange(num_trunk_steps - 1, index))
    state, mark, taken = -1, None, set()
    for step, move in route(walk_of(parents, num_trunk_steps)):
        state, mark = (
            (mark if move is Move.RETURN else state),
            (state if move is Move.MARK else mark),
        )
        assert step.parent == state
        taken.add(state := step.row)
    assert taken == set(range(30))


def test_a_long_chain_with_a_guess_beside_each_node_takes_no_step_twice():
    parents = [-1] + [2 * (index // 2) for index in range(100)]
    assert len(list(route(walk_of(parents, 1)))) == len(parents)


def test_the_closed_form_is_stable_when_all_keys_are_alike_and_nothing_decays():
    kind, values = (
        Scan(1, 4, 1, 3, is_delta=True),
        torch.randn(150, 3, generator=torch.manual_seed(0)),
    )
    keys = torch.full((150, 4), 0.5)
    inputs = torch.cat((keys, keys, values, torch.zeros(150, 1), torch.ones(150, 1)), dim=1)
    walk = walk_of(range(-1, 149), 150)._replace(start=[torch.zeros(1, *kind.state_shape)])
    outputs = ClosedForm(torch, torch.as_tensor, [walk]).run(kind, 0, 0, inputs, None)
    np.testing.assert_allclose(outputs, values, atol=1e-4)  # each overwrites the one before


def saved_after(*passes, max_messages=4):
    checkpoints, length = Checkpoints([END], max_messages), 0
    for tokens in passes:
        planned = checkpoints.plan(length, tokens)
        checkpoints.saved |= dict.fromkeys(planned)
        length += len(tokens)
    return sorted(checkpoints.saved)


def message(length):
    return [0] * (length - 1) + [END]


def test_the_last_two_messages_and_the_longest_keep_their_checkpoints():
    assert saved_after(*map(message, (100, 5, 6, 50, 7, 8, 9))) == [100, 161, 176, 185]


def test_a_long_reply_moves_one_checkpoint_along_and_pushes_out_no_message():
    assert saved_after(message(10), message(5), *[[0]] * (3 * STRIDE)) == [10, 15, 3 * STRIDE]
