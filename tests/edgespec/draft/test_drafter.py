from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from edgespec._draft.tree_policy import TreePolicy
from edgespec._draft.verifier_timing import DraftTiming, VerifierTiming
from edgespec._network.link_estimator import LinkEstimator
from edgespec_engines.draft.chance_estimator import NUM_CANDIDATES, ChanceEstimator
from edgespec_engines.draft.vocab_bridge import make_bridge
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.wire.messages import ChatMessage, Commit, PassReport
from tests import tiny
from tests.harness import CHAT, Expanding, converse, make_drafter, plain_reply, spy_on


def begin(drafter, chat=CHAT, **values):
    prompt_ids = drafter.model.engine.tokenizer.encode_chat(chat)
    drafter.begin(
        DraftContext(prompt_ids, Options(seed=0, **values), tiny.VOCAB_SIZE, {tiny.END_TOKEN})
    )
    return prompt_ids


def test_the_target_as_its_own_drafter_guesses_its_samples(verifier, open_engine, target_path):
    """This holds only if both ends use the same noise, penalties and cache."""
    drafter = make_drafter(open_engine(target_path))
    options = {"temperature": 1.2, "frequency_penalty": 0.5, "top_p": 0.95, "max_tokens": 150}
    commits = converse(verifier, drafter, **options).of(Commit)
    assert all(commit.num_accepted for commit in commits[1:-1])
    assert len(commits) < 40


def test_a_commit_keeps_the_surviving_subtree_and_its_cache(open_engine, target_path):
    drafter = make_drafter(open_engine(target_path))
    truth = plain_reply(drafter.model.engine, temperature=0, max_tokens=2)
    begin(drafter, temperature=0)
    inputs = spy_on(drafter.model.engine)
    for _ in range(8):
        drafter.propose(DraftTiming())
    num_passes = len(inputs)
    drafter.update(truth)
    blocks = [drafter.propose(DraftTiming()) for _ in range(3)]
    assert {block.position for block in blocks} == {2}
    assert not any(seq_input.tokens for seq_input in inputs[num_passes:])
    nodes = [node for seq_input in inputs for node in seq_input.nodes]
    assert len(nodes) == len(set(nodes))


def test_the_next_turn_reuses_the_cache(open_engine, draft_path):
    drafter = make_drafter(open_engine(draft_path))
    first = begin(drafter)
    for _ in range(4):
        drafter.propose(DraftTiming())
    inputs = spy_on(drafter.model.engine)
    second = begin(drafter, [*CHAT, ChatMessage("assistant", "Noon."), *CHAT])
    drafter.propose(DraftTiming())
    assert inputs[0].tokens == second[len(first) :]


def test_the_drafter_rests_when_nothing_is_worth_drafting(open_engine, draft_path):
    drafter = make_drafter(open_engine(draft_path))
    begin(drafter)
    assert None in [drafter.propose(DraftTiming()) for _ in range(60)]
    drafter.update([200, 201, 202])
    assert drafter.propose(DraftTiming()).position == 3


def test_a_chat_beyond_the_drafter_s_context_refills_it_seldom(verifier, open_engine, draft_path):
    drafter = make_drafter(open_engine(draft_path, context_length=64))
    inputs, options = spy_on(drafter.model.engine), {"temperature": 0.5, "max_tokens": 200}
    transcript = converse(verifier, drafter, **options)
    assert transcript.tokens == plain_reply(verifier.engine, **options)
    assert sum(commit.num_accepted for commit in transcript.of(Commit)[-30:]) > 0
    assert sum(len(seq_input.tokens) for seq_input in inputs) < 2 * 230


def test_turns_beyond_the_drafter_s_context_share_its_cache(open_engine, draft_path):
    drafter = make_drafter(open_engine(draft_path, context_length=128))
    chat = [ChatMessage("user", "abcdefg " * 17)]
    begin(drafter, chat)
    while drafter.propose(DraftTiming()):
        pass
    inputs = spy_on(drafter.model.engine)
    begin(drafter, [*chat, ChatMessage("assistant", "a")])
    drafter.propose(DraftTiming())
    assert [len(seq_input.tokens) for seq_input in inputs] == [14]


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_another_tokenizer_is_bridged_through_text(verifier, open_engine, make_gguf, temperature):
    """The same model, but it lacks some of the target's tokens and has others in their place."""
    other = open_engine(make_gguf(merges=["Ġ t", "h e", "o r", "a n", "e e"]))
    chat = [ChatMessage("user", "in the 猫 🙂 her")]
    options = {"temperature": temperature, "max_tokens": 150}
    transcript = converse(verifier, make_drafter(other), chat, **options)
    assert transcript.tokens == plain_reply(verifier.engine, chat, **options)
    assert transcript.num_accepted > 30


def test_a_bridge_keeps_the_bytes_and_scores_the_target_s_tokens(open_engine, draft_path):
    tokenizer = open_engine(draft_path).tokenizer
    pieces = [b"</s>", b"", b" th", b"h", "猫🙂".encode(), b"\xe7"]
    bridge = make_bridge(tokenizer, DraftContext([], Options(seed=0), 6, {0}, pieces))
    for token in (0, 2, 3, 4, 5):
        assert b"".join(tokenizer.pieces[own] for own in bridge.spell(token)) == pieces[token]
    logits = np.zeros(tiny.VOCAB_SIZE, np.float32)
    for piece, score in {b"<|im_end|>": 1, b" the": 2, b"h": 3, b"he": 4, b"\xe7": 5}.items():
        logits[tokenizer.pieces.index(piece)] = score
    assert bridge.project(logits).tolist() == [1, -np.inf, 2, 4, -np.inf, 5]
    for allowed in ([0, 3], [2], [4]):
        own = bridge.own_mask(TokenMask.pack(np.isin(range(6), allowed)))
        expected = np.where(np.isin(range(6), allowed), bridge.project(logits), -np.inf)
        assert bridge.project(own.apply(logits)).tolist() == expected.tolist()
    assert bridge.spell_all([2, 4]) == [*bridge.spell(2), *bridge.spell(4)]
    assert bridge.encode("h th?猫🙂") == [3, 2, 4]


def test_a_token_that_only_the_target_has_is_read_as_a_stand_in(open_engine, draft_path):
    context = DraftContext([], Options(seed=0), tiny.VOCAB_SIZE + 1, {0})
    bridge = make_bridge(open_engine(draft_path).tokenizer, context)
    assert (bridge.spell_all([5, 6]), bridge.spell_all([5, tiny.VOCAB_SIZE])) == ([5, 6], [5, 0])


def expanded(tree, cost, timing):
    """Return the tokens of the leaves that a source's next pass takes."""
    source, policy = Expanding(cost, can_expand=lambda node: node.parent is not None), TreePolicy()
    source.begin(None, tree)
    policy.begin(tree)
    values = partial(policy.value_nodes, timing)
    source.propose(Demand(0, values, lambda _: policy.min_value(timing)))
    return [node.token for node in source.nodes]


@pytest.mark.parametrize(("seconds_for_four", "expected"), [(4.0, [1]), (1.1, [1, 2, 3])])
def test_the_width_of_a_pass_follows_its_cost(seconds_for_four, expected):
    tree = DraftTree()
    for token, chance in [(2, 0.3), (1, 0.5), (3, 0.1), (4, 0.001)]:
        tree.add(tree.root, token, chance)
    assert expanded(tree, PassCost({1: 1.0, 4: seconds_for_four}), DraftTiming()) == expected


def test_leaves_must_be_worth_a_pass_together_and_less_on_a_long_link():
    tree, cost = DraftTree(), PassCost({1: 1.0, 4: 1.0})
    tree.add(tree.root, 1, 0.2)
    assert expanded(tree, cost, DraftTiming()) == []
    assert expanded(tree, cost, DraftTiming(delay_s=2)) == [1]
    tree.add(tree.root, 2, 0.19)
    assert expanded(tree, cost, DraftTiming()) == [1, 2]


@pytest.mark.parametrize("scatter", [0.2, 1.0, 2.5])
def test_the_estimator_learns_how_often_the_best_guess_is_right(scatter):
    rng, estimator, stated, hits = np.random.default_rng(0), ChanceEstimator(), [], []
    for _ in range(1500):
        scores = 3 * rng.normal(size=100)
        picked = int(np.argmax(scores + scatter * rng.gumbel(size=100)))
        candidates = Sampler(Options(seed=0, temperature=0), []).rank(scores, [], NUM_CANDIDATES)
        stated.append(estimator.estimate(candidates)[candidates.tokens[0]])
        hits.append(candidates.tokens[0] == picked)
        estimator.observe(candidates, picked)
    assert np.mean(stated[300:]) == pytest.approx(np.mean(hits[300:]), abs=0.04)


def policy_over(chances):
    """Return a policy, and the chain below its one committed token."""
    tree, policy = DraftTree(), TreePolicy()
    tree.commit(0)
    chain = [tree.root]
    for chance in chances:
        chain.append(tree.add(chain[-1], 1, chance))
    policy.begin(tree)
    return policy, chain[1:]


def test_nodes_that_the_verifier_will_have_passed_are_not_sent_alone():
    policy, _ = policy_over([0.9] * 3)
    far = DraftTiming(committed_at=0, pass_s=1, delay_s=2.5)
    assert policy.to_send(far) == []
    policy, chain = policy_over([0.9] * 4)
    assert policy.to_send(far) == chain
    assert policy.to_send(far) == []


def test_a_node_is_sent_again_once_its_chance_has_changed_much():
    policy, chain = policy_over([0.9] * 3)
    assert policy.to_send(DraftTiming()) == chain
    for chance, expected in [(0.85, []), (0.3, chain[:2]), (0.3, [])]:
        chain[1].chance = chance
        assert policy.to_send(DraftTiming()) == expected


def test_what_found_no_room_is_sent_later_if_it_is_still_of_use():
    policy, chain = policy_over([0.9] * 3)
    assert policy.to_send(DraftTiming(room_bytes=0)) == []
    assert policy.to_send(DraftTiming(room_bytes=40)) == chain[:2]
    assert policy.to_send(DraftTiming(now=5, committed_at=0)) == []
    assert policy.to_send(DraftTiming()) == chain


def test_several_of_the_draft_model_s_tokens_spell_one_of_the_target_s(open_engine, make_gguf):
    """It reads "Hi", and is sure of "a", "b", "c" and then "d". The target has "ab" and "abc"."""
    engine = open_engine(make_gguf())
    own, forward = engine.tokenizer.pieces, engine.forward
    follows = {own.index(bytes([a])): own.index(bytes([b])) for a, b in pairwise(b"iabcde")}

    def scripted(inputs):
        (one,), (output,) = inputs, forward(inputs)
        for token, row in zip(
            [*one.tokens[-1:], *(n.token for n in one.nodes)], output.logits, strict=True
        ):
            row[follows.get(token, 0)] += 100
        return [output]

    engine.forward = scripted
    pieces, drafter = [b"</s>", b"Hi", b"a", b"b", b"c", b"d", b"ab", b"abc"], make_drafter(engine)
    drafter.begin(DraftContext([1], Options(seed=0, temperature=0), len(pieces), {0}, pieces))
    for _ in range(4):
        drafter.propose(DraftTiming())
    line = drafter.main_line()
    assert [pieces[node.token] for node in line] == [b"abc", b"d"]
    assert line[0].chance > 0.9


def test_the_more_the_verifier_guesses_by_itself_the_deeper_the_drafter_aims():
    def deepest_share(local_hit_rate):
        policy, chain = policy_over([0.9] * 6)
        timing = DraftTiming(committed_at=0, pass_s=1, delay_s=2.5, local_hit_rate=local_hit_rate)
        values = policy.value_nodes(timing, bool, PassCost({1: 0.1}))
        return values[chain[-1]] / values[chain[2]]

    assert deepest_share(0.5) > 1 > deepest_share(0)


def test_a_crowded_verifier_is_sent_only_likely_nodes():
    def sent(num_requests):
        policy, _ = policy_over([0.3] * 4)
        timing = VerifierTiming(LinkEstimator(), plain_s=0.02)
        timing.observe(PassReport(0.02, 0.02, num_requests=num_requests))
        return len(policy.to_send(DraftTiming(min_survival=timing.at(0, 0, 0, 1).min_survival)))

    assert (sent(1), sent(64)) == (4, 2)
