"""A constrained reply is the one that constrained plain decoding gives, whatever is drafted."""

import json
import re
import threading
import time

import jsonschema
import numpy as np
import pytest

from edgespec import Client, RequestError
from edgespec._draft.verifier_timing import DraftTiming
from edgespec_engines.draft.model_source import ModelSource
from edgespec_engines.grammar import compile_check, constraint, sandbox
from edgespec_engines.grammar.lark_writer import GrammarSpec, write_grammar
from edgespec_engines.interface import SequenceInput
from edgespec_protocols.draft.retrieval import Retrieval
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.reply.format import ReplyFormat
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.wire.messages import Refused
from tests import tiny
from tests.harness import (
    CHAT,
    SPARE_SEQUENCE,
    Scripted,
    always_wrong,
    at_random,
    chain,
    converse,
    make_drafter,
    make_verifier,
    perfect,
    script,
    spy_on,
)
from tests.server.request.schemas import SCHEMAS

SAMPLING = {"temperature": 1.5, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.2}


def grammar_of(**values):
    return write_grammar(GrammarSpec(Options(seed=0, **values), ReplyFormat())).text


def plain_constrained(verifier, **values):
    """A token a pass, with a fresh matcher for each."""
    engine, options = verifier.engine, Options.parse({"seed": 0, **values})
    tokenizer = compile_check.make_tokenizer(verifier.compiler.texts, engine.tokenizer.end_tokens)
    grammar = write_grammar(GrammarSpec(options, ReplyFormat())).text
    pending, reply = engine.tokenizer.encode_chat(CHAT), []
    sampler = Sampler(options, pending)
    while tiny.END_TOKEN not in reply:
        (output,) = engine.forward([SequenceInput(SPARE_SEQUENCE, pending)])
        matcher = compile_check.make_matcher(tokenizer, grammar)
        assert matcher.consume_tokens(reply)
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        pending = [sampler.pick(np.where(allowed, output.logits[0], -np.inf), reply)]
        reply += pending
    engine.rewind(SPARE_SEQUENCE, 0)
    return reply


def ending_early(truth):
    """True tokens, an end token where the grammar has none, and true tokens again."""

    def draft(reply):
        first, *rest = truth[len(reply) :][:4]
        return chain(len(reply), [first, tiny.END_TOKEN, *rest])

    return Scripted(draft)


@pytest.mark.parametrize("name", SCHEMAS)
def test_json_is_exact_and_valid_under_drafts_that_break_it(
    verifier, open_engine, draft_path, name
):
    schema, seed = SCHEMAS[name], list(SCHEMAS).index(name)
    options = {"json_schema": json.dumps(schema), "seed": seed}
    options |= SAMPLING if seed % 3 else {"temperature": 0.7}
    truth = plain_constrained(verifier, **options)
    guided = make_drafter(open_engine(draft_path), retrieves=True)
    for drafter in (None, always_wrong(truth), at_random(truth), ending_early(truth), guided):
        transcript = converse(verifier, drafter, **options)
        assert (transcript.tokens, transcript.reason) == (truth, "stop")
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    jsonschema.validate(json.loads(transcript.text), schema, format_checker=checker)


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"regex": r"(yes|no)/\d{2,4} [a-f]{9}"}, r"(yes|no)/[0-9]{2,4} [a-f]{9}"),
        ({"grammar": 'start: "(" item ("," item){3} ")"\nitem: /[a-c]/'}, r"\([a-c](,[a-c]){3}\)"),
        ({"grammar": 'root ::= "<" [0-9] [x-z] ">"  # GBNF'}, r"<[0-9][x-z]>"),
    ],
)
def test_patterns_and_grammars_hold_on_every_engine(open_engine, target_model, option, pattern):
    verifier = make_verifier(open_engine(target_model))
    truth = plain_constrained(verifier, **option)
    transcript = converse(verifier, perfect(truth), **option)
    assert (transcript.tokens, transcript.num_accepted > 1) == (truth, True)
    assert re.fullmatch(pattern, transcript.text)


def begin(drafter, **values):
    tokenizer, options = drafter.model.engine.tokenizer, Options(seed=0, **values)
    prompt_ids = tokenizer.encode('{"b": x, "b": x, "')
    grammar = grammar_of(**values)
    drafter.begin(
        DraftContext(prompt_ids, options, tiny.VOCAB_SIZE, {tiny.END_TOKEN}, None, grammar)
    )
    return grammar


def test_forced_text_is_drafted_without_a_pass_of_the_model(open_engine, draft_path):
    engine = open_engine(draft_path)
    drafter, inputs = make_drafter(engine), spy_on(engine)
    begin(drafter, regex="in the hall [0-9]")
    (block,) = drafter.propose_together({drafter: DraftTiming()}, resting=[ModelSource])
    pieces = [engine.tokenizer.pieces[node.token] for node in block.nodes]
    assert (pieces[:2], b"".join(pieces), inputs) == ([b"in", b" the"], b"in the hall ", [])


@pytest.mark.parametrize(("forced", "first"), [("her", b"he"), ("<|im_start|>", b"<")])
def test_forced_text_is_split_as_the_tokenizer_would_if_the_grammar_allows(
    open_engine, make_gguf, forced, first
):
    # It merges "h e" before "e r", and so never comes to the longest token.
    engine = open_engine(make_gguf(merges=["h e", "e r", "h er", "Ġ t", "i n"]))
    drafter = make_drafter(engine)
    begin(drafter, regex=f"{re.escape(forced)}[0-9]")
    (block,) = drafter.propose_together({drafter: DraftTiming()}, resting=[ModelSource])
    assert engine.tokenizer.pieces[block.nodes[0].token] == first


def test_a_grammar_is_compiled_once_for_each_owner_and_always_starts_afresh(verifier, monkeypatch):
    compiled, make_matcher = [], compile_check.make_matcher
    monkeypatch.setattr(
        compile_check, "make_matcher", lambda *given: compiled.append(1) or make_matcher(*given)
    )
    grammar, masks = grammar_of(regex="ab"), []
    for owner in "aab":
        state = verifier.compiler.start(grammar, owner)
        masks.append(state.allowed.tokens())
        state.advance(*verifier.engine.tokenizer.encode("a"))
        assert state.allowed.tokens() != masks[0]
    assert masks[0] == masks[1] == masks[2]
    assert len(compiled) == 2


@pytest.mark.parametrize("name", ["optional", "any of", "enum", "recursive"])
def test_each_branch_of_the_drafter_has_a_fresh_matcher_s_mask(open_engine, draft_path, name):
    drafter = make_drafter(open_engine(draft_path), retrieves=True)
    grammar = begin(drafter, json_schema=json.dumps(SCHEMAS[name]), temperature=1)
    texts = [drafter.model.engine.tokenizer.reply_bytes(token) for token in range(tiny.VOCAB_SIZE)]
    tokenizer = compile_check.make_tokenizer(texts, {tiny.END_TOKEN})
    tree, num_branches = drafter.tree, 0
    while tiny.END_TOKEN not in tree.committed and len(tree.committed) < 30:
        for _ in range(6):
            drafter.propose(DraftTiming())
        # The model may be sure of every token, so another source branches too.
        first = drafter.main_line()[0]
        rivals = tree.allowed(first).tokens()[:2]
        tree.propose(Retrieval(), first, dict.fromkeys(rivals, 0.5))
        for survival, node in tree.by_survival():
            if survival >= 0.02 and node.token != tiny.END_TOKEN:
                matcher = compile_check.make_matcher(tokenizer, grammar)
                assert matcher.consume_tokens(tree.committed + [one.token for one in node.path()])
                allowed = np.flatnonzero(list(matcher.compute_logit_bias())).tolist()
                assert tree.allowed(node).tokens() == allowed
                num_branches += len(node.children) > 1
        drafter.update([drafter.main_line()[0].token])
    assert num_branches


def test_a_dead_end_fails_the_reply_instead_of_ending_it(verifier):
    transcript = converse(verifier, grammar='start: "abc" loop\nloop: loop "x"')
    (refused,) = transcript.of(Refused)
    assert (transcript.text, refused.code) == ("abc", "invalid_request")


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ({"json_schema": "{"}, "must be a JSON object"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#/nothing"}}, "nothing"),
        ({"json_schema": {"const": {1}}}, "plain JSON"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "neither Lark nor GBNF"),
        (
            {"grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(8000))},
            "too deep",  # in the verifier's own process, this would be a segmentation fault
        ),
    ],
)
def test_a_bad_grammar_is_refused_with_the_cause(url, option, complaint):
    with Client(url, draft=None) as client:
        with pytest.raises(RequestError, match=complaint):
            client.chat("Go.", **option)
        assert client.chat("Go.", regex="fine").text == "fine"


def test_a_slow_grammar_is_ended_and_stalls_no_other_reply(url, monkeypatch):
    may_go_on, write = threading.Event(), constraint.GrammarCompiler.write

    def held_up(compiler, spec):
        return (spec.options.grammar or may_go_on.wait(60)) and write(compiler, spec)

    with Client(url, draft=None, timeout=30) as client:
        client.chat("Go.", regex="known")
        monkeypatch.setattr(sandbox, "COMPILE_S", 0.5)
        monkeypatch.setattr(constraint.GrammarCompiler, "write", held_up)
        quadratic = client.stream("Go.", grammar="\n" * 130_000 + 'root ::= "a"')
        waiting = [client.stream("Go.", regex="new") for _ in range(20)]
        with pytest.raises(RequestError, match=r"takes over 0\.5 s"):
            list(quadratic)
        assert len(client.chat("Go.", max_tokens=30).token_ids) == 30
        assert client.chat("Go.", regex="known").text == "known"
        monkeypatch.undo()
        may_go_on.set()
        assert {"".join(chunk.text for chunk in one) for one in waiting} == {"new"}


def test_a_constrained_reply_resumes_where_it_was(verifier, url):
    options = {"json_schema": SCHEMAS["uuid"], "seed": 1}
    with Client(url, draft=None) as client:
        truth = client.chat("Go.", **options)
        spy_on(verifier.engine, delay_s=0.01)
        stream, device = client.stream("Go.", **options), client._device
        while len(stream.reply.token_ids) < 5:
            time.sleep(0.001)
        device.session._loop.call_soon_threadsafe(device.session.connection.abort)
        assert "".join(chunk.text for chunk in stream) == truth.text
        assert stream.reply.stats.reconnects == 1


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_thinking_model_thinks_freely_first(open_engine, make_gguf, start_daemon, opening):
    template = tiny.TEMPLATE.replace("assistant\n", f"assistant\n{opening}") + "{# </think> #}"
    verifier = make_verifier(open_engine(make_gguf(template=template)))
    script(verifier, "<think>\n".removeprefix(opening) + "Not 8 <.\n</think>\n\n42")
    with Client(start_daemon(verifier), draft=None) as client:
        reply = client.chat("Go.", regex=r"\d\d")
        assert (reply.reasoning, reply.text) == ("Not 8 <.", "42")
        assert re.fullmatch(r"\d\d", client.complete("<think>", regex=r"\d\d").text)
