"""How stored/ was written: by running this with release 0.1 first on the path.

Those files stand for what users have on their disks, so they are never written again. This script
uses that release's private modules, and need not run on a later one.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from edgespec import ToolCall
from edgespec_engines.loading import prepare
from edgespec_tui.chat.export import export
from edgespec_tui.chat.history import Chat, Details, Message, ToolUse
from edgespec_tui.chat.store import Store
from edgespec_tui.cli import main
from tests import tiny
from tests.daemons import run_daemon
from tests.release.surface import describe_surface

SMALL = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 1024}


def write_chats():
    chat = Chat(system="Answer briefly.", options={"temperature": 0.5, "stop": ["END"]})
    question = chat.add(Message("user", "Regnet es in Bergen? ☔"))
    use = ToolUse(ToolCall("call_1", "weather", '{"city": "Bergen"}'), 0, 0, "Rain.", False, True)
    details = Details("target", 7, 90, 12, 31.5, [(0, 4)], [use])
    failed = Details(error="The verifier has gone.")
    with closing(Store(Path("chats.db"))) as store:
        for answer in (
            Message("assistant", "It r", "", "error", failed, question.id),
            Message("assistant", "Ja, **immer**.", "Look it up.", "stop", details, question.id),
        ):
            store.save(chat, chat.branch(chat.add(answer)))
        store.prefer("theme", "nord")
    Path("chats.db.lock").unlink(missing_ok=True)
    export(chat, "export.json")


def write_models():
    tiny.write_model(Path("target"), **SMALL)
    tiny.write_model(Path("draft"), noise=0.3, **SMALL)
    prompts = (json.dumps({"prompt": f"Count to {number}."}) for number in range(40))
    Path("prompts.jsonl").write_text("\n".join(prompts))
    flags = "prompts.jsonl --model target --dtype f32 --max-tokens 16 --learning-rate"
    for command in (
        f"train distill {flags} 0.002 --draft draft --output distilled",
        f"train dspark {flags} 0.01 --block-size 4 --markov-rank 64 --output dspark",
        "simulate --record traces.json --prompts prompts.jsonl --num-prompts 2 --max-tokens 16 "
        "--model target --draft distilled",
    ):
        assert main(command.split()) == 0
    for folder in ("draft", "distilled/training", "dspark/training"):
        shutil.rmtree(folder)
    Path("prompts.jsonl").unlink()


def write_program_s_output():
    target = prepare("target", "f32", engine="llama").path
    with run_daemon(target, "--api-key", "key", delay_s=0) as daemon:
        command = [sys.executable, "../program.py", f"ws://127.0.0.1:{daemon.port}", "distilled"]
        Path("program.json").write_bytes(subprocess.check_output(command))


if __name__ == "__main__":
    os.chdir(Path(__file__).with_name("stored"))
    write_chats()
    write_models()
    write_program_s_output()
    Path("surface.txt").write_text("".join(f"{fact}\n" for fact in sorted(describe_surface())))
