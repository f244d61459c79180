"""Tiny drafters, trained for a few steps and then used."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from edgespec import Client
from edgespec_engines.heads.head import Guess
from edgespec_engines.interface import SequenceInput
from edgespec_lab.train import answers, fitting, judging
from edgespec_lab.train.eagle3 import Eagle3Trainee
from edgespec_lab.train.temperatures import scale_sequentially
from edgespec_protocols.wire.messages import ChatMessage
from edgespec_tui.cli import main
from tests import tiny
from tests.daemons import run_daemon
from tests.engines.heads.driving import beside, guess_by_levels, make_eager_verifier
from tests.engines.heads.mtp_reference import change_tensors
from tests.harness import at_random, converse, make_drafter, plain_reply

PROMPTS = [f"Count to {number}." for number in range(40)]


@pytest.fixture(scope="module")
def train(tmp_path_factory, target_folder):
    prompts = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": one}) + "\n" for one in PROMPTS))

    def run(kind, output, *flags):
        common = f"--model {target_folder} --dtype f32 --threads 1 --max-tokens 16"
        return main(["train", kind, str(prompts), "--output", str(output), *common.split(), *flags])

    return run


@pytest.fixture(scope="module")
def dspark(train, tmp_path_factory):
    output = tmp_path_factory.mktemp("dspark")
    assert train("dspark", output, "--learning-rate", "0.01", "--block-size", "4") == 0
    return output


@pytest.fixture(scope="module")
def eagle3(train, tmp_path_factory):
    output = tmp_path_factory.mktemp("eagle3")
    assert train("eagle3", output, "--learning-rate", "0.01", "--steps", "3") == 0
    return output


@pytest.fixture(params=["dspark", "eagle3"])
def head(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def slow_pair(dspark, target_folder, tmp_path_factory):
    """The target and its head, with so many layers that add nothing that the head pays."""
    root, depth = tmp_path_factory.mktemp("slow"), 200
    target, head = (shutil.copytree(one, root / one.name) for one in (target_folder, dspark))
    idle = {
        name.replace("layers.0.", f"layers.{number}."): torch.zeros_like(tensor)
        for name, tensor in load_file(target / "model.safetensors").items()
        for number in range(2, depth)
        if "layers.0." in name
    }
    change_tensors(target, idle)
    for path, changes in (
        (target / "config.json", {"num_hidden_layers": depth}),
        (head / "config.json", {"num_target_layers": depth, "target_layer_ids": [0, depth - 1]}),
    ):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return target, head


def numbers_in(line):
    return [float(one) for one in re.findall(r"\d+\.\d+", line)]


def test_the_answers_are_plain_decoding_s(dspark, verifier):
    saved = list(answers.Answers(dspark / "training" / "answers", range(len(PROMPTS))))
    tokenizer = verifier.engine.tokenizer
    chats = {
        tuple(tokenizer.encode_chat(chat)): chat
        for chat in ([ChatMessage("user", one)] for one in PROMPTS)
    }
    for answer in saved[::7]:
        tokens, length = answer.tokens.tolist(), answer.prompt_length
        chat = chats[tuple(tokens[:length])]
        assert tokens[length:] == plain_reply(verifier.engine, chat, temperature=0, max_tokens=16)
        assert len(answer.features) == len(tokens) - 1


def test_a_dspark_head_s_loss_falls_and_its_checkpoint_serves(dspark, slow_pair, verifier):
    losses = torch.load(dspark / "training" / "checkpoint" / "state.pt")["losses"]
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])
    chat, options = [ChatMessage("user", "Count to 41.")], {"temperature": 0, "max_tokens": 16}
    with (
        run_daemon(slow_pair[0], "--dtype", "f32", "--dspark", slow_pair[1], delay_s=0) as daemon,
        Client(f"ws://127.0.0.1:{daemon.port}", draft=None) as client,
    ):
        reply = client.chat(chat[0].content, **options)
    assert reply.token_ids == plain_reply(verifier.engine, chat, **options)
    assert reply.stats.accepted_tokens > 0


def test_an_eagle3_head_learns_and_is_saved_in_the_released_layout(eagle3, train, capsys):
    assert train("eagle3", eagle3, "--learning-rate", "0.01", "--steps", "3") == 0
    losses, (tree, chain) = map(numbers_in, capsys.readouterr().out.splitlines()[:2])
    assert (losses[-1] < 0.8 * losses[0], tree > chain > 1.2) == (True, True)
    tensors = load_file(eagle3 / "model.safetensors")
    names = {name.partition(".")[0] for name in tensors}
    assert names == {"fc", "midlayer", "norm", "lm_head", "d2t", "t2d"}
    places = torch.arange(len(tensors["d2t"]))
    assert (places + tensors["d2t"]).tolist() == tensors["t2d"].nonzero()[:, 0].tolist()
    assert json.loads((eagle3 / "config.json").read_text())["edgespec_format_version"] == 1


def test_each_step_of_eagle3_s_training_is_what_its_checkpoint_then_drafts(
    eagle3, target_folder, open_engine, tmp_path
):
    saved = answers.Answers(eagle3 / "training" / "answers", range(4))
    target = transformers.AutoModelForCausalLM.from_pretrained(target_folder)
    trainee, answer = Eagle3Trainee(target, 3, saved), saved.read(0)
    trainee.save(tmp_path)
    engine, tokens = open_engine(beside(target_folder, tmp_path)), answer.tokens.tolist()
    anchors, trees = [5, 0], {}
    for anchor in anchors:
        root = answer.prompt_length + anchor
        engine.forward([SequenceInput(anchor, tokens[:root])])
        trees[anchor] = tokens[root], [tuple(tokens[root + 1 :][:depth]) for depth in range(3)]
    guesses = guess_by_levels(engine, trees)
    served = [[guesses[one, path].logits for path in trees[one][1]] for one in anchors]
    trained = trainee.run(answer, torch.tensor(anchors)).logits.detach()
    # Both the stored features and the checkpoint are in bf16.
    served = torch.tensor(np.array(served))[:, :, trainee.draft_tokens]
    assert ((served - trained).norm(dim=2) < 0.015 * trained.norm(dim=2)).all()


def test_the_judge_counts_a_pass_for_each_run_of_right_guesses(eagle3, target_folder, monkeypatch):
    saved = answers.Answers(eagle3 / "training" / "answers", range(1))
    target = transformers.AutoModelForCausalLM.from_pretrained(target_folder)
    trainee, tokens = Eagle3Trainee(target, 1, saved), saved.read(0).tokens.tolist()
    head = trainee.as_head(1)

    def second_best_is_right(inputs):
        ((sequence, nodes, *_),) = inputs
        logits = np.full((len(nodes), tiny.VOCAB_SIZE), -np.inf, np.float32)
        for row, node in zip(logits, nodes, strict=True):
            right = tokens[min(sequence.trunk_length + 1 + len(node.path()), len(tokens) - 1)]
            row[[right ^ 1, right]] = 0.01, 0
        return [Guess(row, None) for row in logits]

    monkeypatch.setattr(head, "guess", second_best_is_right)
    monkeypatch.setattr(trainee, "as_head", lambda _: head)
    # Eight nodes hold two whole levels, so a pass commits three tokens.
    assert judging.tokens_per_pass(trainee, saved) == {"tree": 3, "chain": 1}


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_with_any_device_drafts_beside_it_the_reply_is_exact(
    head, target_folder, draft_path, open_engine, temperature
):
    verifier = make_eager_verifier(open_engine(beside(target_folder, head)))
    options = {"temperature": temperature, "max_tokens": 60, "presence_penalty": 0.2}
    truth = plain_reply(verifier.engine, **options)
    for drafter in (None, at_random(truth), make_drafter(open_engine(draft_path))):
        transcript = converse(verifier, drafter, **options)
        assert (transcript.tokens, transcript.num_drafted > 0) == (truth, True)


def test_a_broken_head_is_left_out_and_fails_no_reply(dspark, target_folder, open_engine, caplog):
    verifier = make_eager_verifier(open_engine(beside(target_folder, dspark)))
    verifier.engine.head.network._norm._scales[:] = torch.nan
    assert converse(verifier, max_tokens=9).tokens == plain_reply(verifier.engine, max_tokens=9)
    assert [record.source for record in caplog.records] == ["BlockSource"]


def test_a_run_that_diverges_saves_nothing(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fitting, "_schedule", lambda *_: 1e30)
    assert train("dspark", tmp_path, "--max-tokens", "4") == 1
    assert "Lower --learning-rate" in capsys.readouterr().err
    assert not [*tmp_path.glob("model.*"), *tmp_path.rglob("state.pt")]


def test_an_interrupted_run_resumes_to_the_same_drafter(train, dspark, tmp_path, monkeypatch):
    def interrupt(owner, name, after):
        function, calls = getattr(owner, name), []

        def counted(*arguments):
            calls.append(None)
            if len(calls) == after + 1:
                raise KeyboardInterrupt
            return function(*arguments)

        monkeypatch.setattr(owner, name, counted)
        return calls

    monkeypatch.setattr(fitting, "_SAVE_INTERVAL_S", 0.3)
    batches, steps = interrupt(answers._Teacher, "answer", 1), interrupt(fitting, "_schedule", 90)
    flags = "--learning-rate", "0.01", "--block-size", "4"
    assert [train("dspark", tmp_path, *flags) for _ in range(3)] == [130, 130, 0]
    assert (len(batches), len(steps) < 91 + 108) == (3, True)
    whole, resumed = (load_file(one / "model.safetensors") for one in (dspark, tmp_path))
    torch.testing.assert_close(resumed, whole)


def test_a_distilled_drafter_agrees_more_and_runs_on_every_engine(train, tmp_path, url, capsys):
    draft, output = tiny.write_model(tmp_path / "draft", noise=0.4), tmp_path / "tuned"
    assert train("distill", output, "--draft", str(draft), "--learning-rate", "0.002") == 0
    losses, (before, after) = map(numbers_in, capsys.readouterr().out.splitlines()[:2])
    assert (losses[-1] < losses[0], after > before + 10) == (True, True)
    for engine in ("llama", "torch", "mlx"):
        with Client(url, draft=str(output), draft_engine=engine) as client:
            assert client.chat("Go.", max_tokens=20).stats.draft_problem is None


def test_nothing_of_another_run_is_overwritten(train, dspark, tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    (tmp_path / "training").mkdir()
    other = tiny.write_model(tmp_path / "other", merges=["a b"])
    for arguments, complaint in (
        (("dspark", tmp_path), "holds other files"),
        (("dspark", dspark, "--max-tokens", "9"), "differs in max_tokens"),
        (("dspark", dspark, "--block-size", "5"), "differs in block_size"),
        (("dspark", tmp_path / "notes.txt"), "Cannot use"),
        (("dspark", tmp_path / "long", "--max-tokens", "250"), "lower --max-tokens"),
        (("dspark", tmp_path / "long", "--max-tokens", "251"), "lower --max-tokens"),
        (("distill", dspark, "--draft", str(dspark)), "would replace"),
        (("distill", tmp_path / "new", "--draft", str(other)), "one tokenizer"),
    ):
        assert train(*arguments) == 1
        assert complaint in capsys.readouterr().err


def test_sequential_scaling_finds_each_depth_s_temperature():
    torch.manual_seed(0)
    truth, temperatures = 1 + 2 * torch.randn(20_000, 3), torch.tensor([2, 0.5, 1])
    survived = torch.bernoulli(truth.sigmoid()).cumprod(1)
    found = scale_sequentially(truth * temperatures, survived, torch.ones_like(truth, dtype=bool))
    assert found == pytest.approx(temperatures.tolist(), rel=0.15)


def test_the_benchmark_turns_the_head_on_and_off_between_runs(slow_pair, draft_path, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "Count to 41."}\n' * 2)
    models = f"--model {slow_pair[0]} --dtype f32 --dspark {slow_pair[1]} --draft {draft_path}"
    runs = f"--prompts {prompts} --max-tokens 16 --link 1 --modes dspark-only"
    assert main(f"bench {models} {runs} --output {tmp_path / 'bench.json'}".split()) == 0
    plain, drafted, _, plain_again = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert plain["token_ids"] == drafted["token_ids"] == plain_again["token_ids"]
    assert plain["stats"]["drafted_tokens"] == plain_again["stats"]["drafted_tokens"] == 0
    assert drafted["stats"]["drafted_tokens"] > 0
