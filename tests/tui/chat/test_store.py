import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from edgespec import Chunk, ToolCall, ToolResult
from edgespec_tui.chat.export import export
from edgespec_tui.chat.history import Chat, Details, Message
from edgespec_tui.chat.store import Store, StoreError


def make_chat(*texts, **settings):
    chat, parent_id = Chat(**settings), None
    for index, text in enumerate(texts):
        message = Message("assistant" if index % 2 else "user", text, parent_id=parent_id)
        parent_id = chat.add(message).id
    return chat


def texts(messages):
    return [message.text for message in messages]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "chats.db"


@pytest.fixture
def store(path):
    with closing(Store(path)) as store:
        yield store


def test_chats_are_searched_renamed_and_deleted(store, path):
    first, second = make_chat("Über 100% of it", "A STRASSE"), make_chat("over", "it")
    for chat in (first, second):
        store.save(chat, chat.branch())
    store.rename(second.id, "Renamed")
    store.save(second, second.branch())

    def found(text):
        return [entry.title for entry in store.search(text)]

    assert found("") == found("it") == ["Renamed", "Über 100% of it"]
    assert found("über straße") == found("%") == ["Über 100% of it"]
    assert found("über over") == []
    store.delete(first.id)
    assert found("it") == ["Renamed"]
    assert path.stat().st_mode & 0o077 == 0


def test_two_windows_on_one_chat_lose_nothing(store, path):
    ours = make_chat("one", "tw")
    store.save(ours, ours.branch())
    with closing(Store(path)) as other:
        theirs = other.load(ours.id)
        ours.messages[1].text = "two"
        store.save(ours, ours.branch())
        for chat, window, text in [(theirs, other, "theirs"), (ours, store, "ours")]:
            chat.add(Message("user", text, parent_id=chat.messages[1].id))
            window.save(chat, chat.branch())
        assert texts(other.load(ours.id).messages) == ["one", "two", "theirs", "ours"]
        other.delete(ours.id)
        store.save(ours, ours.branch())
        assert texts(other.load(ours.id).branch()) == ["one", "two", "ours"]


def test_processes_that_start_together_share_a_new_store(path):
    code = """if True:
        import sys, pathlib
        from edgespec_tui.chat.store import Store
        from edgespec_tui.chat.history import Chat, Message
        store = Store(pathlib.Path(sys.argv[1]))
        for _ in range(50):
            chat = Chat()
            store.save(chat, [chat.add(Message("user", "hi"))])
    """
    writers = [subprocess.Popen([sys.executable, "-c", code, path]) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    with closing(Store(path)) as store:
        assert len(store.search()) == 100


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: b"not a database" * 99, "damaged"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:4096] + b"\xff" * 4096 + data[8192:], "damaged"),
        (lambda data: data[:68] + b"else" + data[72:], "not a store of chats"),
        (lambda data: data[:63] + b"\x02" + data[64:], "later edgespec"),
    ],
)
def test_a_store_that_cannot_be_trusted_is_reported_and_left_alone(path, spoil, message):
    with closing(Store(path)) as store:
        chat = make_chat("x" * 10**5)
        store.save(chat, chat.branch())
    path.write_bytes(data := spoil(path.read_bytes()))
    with pytest.raises(StoreError, match=message):
        Store(path)
    assert path.read_bytes() == data


def test_a_store_of_version_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript(Path(__file__).with_name("store-v1.sql").read_text())
    with closing(Store(tmp_path / "old.db")) as store:
        chat = store.load(store.search()[0].id)
        assert store.preferences() == {"theme": "nord"}
    assert (chat.system, chat.options, texts(chat.messages)) == ("s", {"top_k": 3}, ["a", "b", "c"])
    reply = chat.branch()[-1]
    assert (reply.reasoning, reply.finish_reason) == ("r", "stop")
    assert reply.details == Details("m", 1, 9, 2, 4.5, [(0, 1)])


def test_an_export_overwrites_nothing(tmp_path):
    chat = make_chat("Hi", "Hello", system="Be brief.")
    chat.add(Message("assistant", "Hey", "Hm", parent_id=chat.messages[0].id))
    page = export(chat, str(tmp_path / "a.md")).read_text()
    assert [word in page for word in ("Be brief.", "Hm", "Hey", "Hello")] == [True] * 3 + [False]
    document = json.loads(export(chat, str(tmp_path / "a.json")).read_text())
    assert (document["format_version"], len(document["messages"])) == (1, 3)
    with pytest.raises(StoreError, match="File exists"):
        export(make_chat("Other"), str(tmp_path / "a.md"))
    assert (tmp_path / "a.md").read_text() == page


def test_the_model_sees_alternating_roles_and_no_refused_prompt():
    chat = make_chat("too long", "", "stopped early", "", "go on", system="s")
    chat.messages[1].finish_reason, chat.messages[3].finish_reason = "error", "cancelled"
    assert chat.to_turns(chat.branch()) == [
        {"role": "system", "content": "s"},
        {"role": "user", "content": "stopped early\n\ngo on"},
    ]


def test_each_step_s_reasoning_goes_back_with_it_and_drafted_text_stays_marked():
    reply, call = Message("assistant"), ToolCall("id", "find", "{}")
    reply.add(Chunk("Look.", "First.", is_drafted=True, tool_calls=(call,)))
    reply.add(ToolResult(call, "A"))
    reply.add(Chunk("Yes", "Second."))
    asking, _, answer = reply.to_turns()
    assert (asking["reasoning_content"], answer["reasoning_content"]) == ("First.", "Second.")
    whole = reply.reasoning + reply.text
    assert [whole[start:end] for start, end in reply.details.drafted] == ["First.", "Look."]
