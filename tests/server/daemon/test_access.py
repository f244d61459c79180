"""Keys, origins, TLS, metrics and logs, over real sockets."""

import http.client
import logging

import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from edgespec import Client, LinkError, RequestError, VerifierError
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_server.daemon import listener
from edgespec_server.daemon.access import Keys
from edgespec_server.daemon.tls import Tls
from tests.harness import CHAT, script, spy_on, wait_until

TEXT = "A quick brown fox jumps over my lazy dog, and so on."


def get(url, path, **headers):
    connection = http.client.HTTPConnection(url.removeprefix("ws://"), timeout=30)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def metrics(url, **headers):
    totals = {}
    for family in text_string_to_metric_families(get(url, "/metrics", **headers)[1]):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def test_every_route_but_health_wants_a_key_and_no_origin(start_daemon, verifier):
    url = start_daemon(verifier, keys=Keys(["one", "two"]), origins=["app://ours"])
    for path in ("/", "/metrics", "/health/../metrics", "/healthy"):
        for offered in ("", "Bearer ", "Bearer on", "Basic one", "one", "Bearer öne"):
            assert get(url, path, Authorization=offered)[0] == 401
        assert get(url, path, Authorization="Bearer one", Origin="http://localhost")[0] == 403
    assert get(url, "/health")[0] == get(url, "/health/live")[0] == 200
    assert get(url, "/metrics", Authorization="bearer two")[0] == 200
    headers = {"Authorization": "Bearer one"}
    with connect(url, origin="app://ours", additional_headers=headers, proxy=None) as socket:
        assert socket.ping().wait(30)


def test_a_changed_key_file_admits_and_revokes(start_daemon, verifier, tmp_path, monkeypatch):
    monkeypatch.setattr(listener, "_WATCH_INTERVAL_S", 0.02)
    path = tmp_path / "keys"
    path.write_bytes("# Ours\r\n\r\nold  # Anna\r\nkept\r\n".encode("utf-16"))
    url, _ = start_daemon(verifier, keys=Keys(path=path)), spy_on(verifier.engine, delay_s=0.05)
    with (
        Client(url, api_key="old", draft=None) as old,
        Client(url, api_key="kept", draft=None) as kept,
    ):
        streams = [old.stream("Hi", seed=0), kept.stream("Hi", seed=0, max_tokens=30)]
        path.write_text("kept\nnew\n")
        with pytest.raises(LinkError, match="does not accept this API key"):
            list(streams[0])
        list(streams[1])
        assert (streams[1].reply.finish_reason, streams[1].reply.stats.reconnects) == ("length", 0)
    assert get(url, "/metrics", Authorization="Bearer new")[0] == 200


def test_a_key_file_that_goes_wrong_opens_nothing(tmp_path, caplog):
    path = tmp_path / "keys"
    path.write_text("# none yet\n")
    with pytest.raises(VerifierError, match="holds no keys"):
        Keys(path=path)
    path.write_text("key Anna's laptop\n")
    keys = Keys(path=path)
    for spoil in (path.unlink, lambda: path.write_text("kéy", encoding="utf-8")):
        spoil()
        for _ in range(3):
            keys.refresh()
        assert (keys.find("Bearer key").name, keys.find("")) == ("Anna's laptop", None)
    assert caplog.text.count("stay as they were") == 2
    path.write_text("")
    keys.refresh()
    assert keys.find("Bearer key"), "it may be half written"
    keys.refresh()
    assert keys.find("Bearer key") is keys.find("") is None


def test_cached_prefixes_stay_with_their_key(start_daemon, verifier):
    url, cached = start_daemon(verifier, keys=Keys(["a", "b"])), []
    for key in "abab":
        with Client(url, api_key=key, draft=None) as client:
            cached.append(client.chat(TEXT, max_tokens=2).stats.cached_tokens > 0)
    assert cached == [False, False, True, True]


def test_tls_needs_the_private_authority_and_takes_a_renewed_certificate(
    start_daemon, verifier, tmp_path
):
    def issue(name):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / name)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        return tmp_path / name

    pem = tmp_path / "server.pem"
    first, tls = issue("first"), Tls(pem, None)
    url = start_daemon(verifier, tls=tls.context)
    with pytest.raises(LinkError, match=r"not trusted.*CA file"):
        Client(url, draft=None)
    with pytest.raises(LinkError, match="not PEM"):
        Client(url, draft=None, ca_file=__file__)
    pem.write_text("half written")
    with pytest.raises(VerifierError):
        tls.reload()
    with Client(url, draft=None, ca_file=first) as client:
        second = issue("second")
        tls.reload()
        assert client.chat("Hi", max_tokens=2).finish_reason == "length"
    Client(url, draft=None, ca_file=second).close()


def test_the_metrics_add_up_to_the_replies(url, verifier):
    script(verifier, f"{TEXT} 0123456789!")
    spy_on(verifier.engine, delay_s=0.01)
    with Client(url, draft="retrieval") as client:
        stream = client.stream(TEXT)
        next(chunks := iter(stream))
        during = metrics(url)
        list(chunks)
        with pytest.raises(RequestError):
            client.chat("x" * 300)
    wait_until(lambda: metrics(url)["edgespec_connections"] == 0)
    stats, after = stream.reply.stats, metrics(url)
    assert (
        after.items()
        >= {
            "vllm:prompt_tokens_total": stats.prompt_tokens,
            "vllm:generation_tokens_total": stats.reply_tokens,
            "vllm:spec_decode_num_draft_tokens_total": stats.drafted_tokens,
            "vllm:spec_decode_num_accepted_tokens_total": stats.accepted_tokens,
            "vllm:inter_token_latency_seconds_count": stats.verify_passes - 1,
            "vllm:request_success_total": 2,
            "vllm:num_requests_running": 0,
            "vllm:kv_cache_usage_perc": 0,
            "edgespec_fallbacks_total": 1,
            "edgespec_refusals_total": 1,
        }.items()
    )
    assert min(stats.accepted_tokens, after["edgespec_expected_accepted_tokens_total"]) > 0
    assert after["edgespec_received_bytes_total"] > stats.bytes_up
    assert (during["edgespec_connections"], during["vllm:num_requests_running"]) == (1, 1)


def test_the_log_holds_no_prompt_reply_or_key(start_daemon, verifier, caplog):
    caplog.set_level(logging.INFO, "edgespec_server")
    script(verifier, "SECRET reply")
    url = start_daemon(verifier, api_key="SECRET-key")
    get(url, "/SECRET?key=SECRET", Authorization="Bearer SECRET-wrong")
    with Client(url, api_key="SECRET-key", draft=None) as client:
        client.chat("SECRET prompt", stop="SECRET stop")
        verifier.engine.tokenizer.encode_chat = lambda chat: int(chat[0].content)
        with pytest.raises(VerifierError, match=r"request \w+-1"):
            client.chat("SECRET prompt")
    records = [vars(one) for one in caplog.records if one.name.startswith("edgespec_server")]
    assert len(records) == 4
    assert "SECRET" not in repr(records)


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.clear() }}",
        "{{ range(10**9) }}",
    ],
)
def test_a_chat_template_runs_in_a_sandbox(source):
    with pytest.raises(RequestError, match=r"unsafe|too big"):
        ChatTemplate(source, bos_token="", eos_token="").render(CHAT)
