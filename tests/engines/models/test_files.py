import json
import shutil
import zipfile
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from edgespec_engines.loading import locate, prepare
from edgespec_engines.models.files import no_progress
from edgespec_protocols.errors import ModelError
from tests import tiny
from tests.pretend import pretend_missing

COMMIT = "0" * 40


@pytest.fixture
def source(tmp_path):
    """What the hub has, under any name."""
    folder = tiny.write_model(tmp_path / "source")
    (folder / "training_args.bin").touch()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_text(settings.pop("chat_template"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text("{}")
    return folder


@pytest.fixture
def fetched():
    return []


@pytest.fixture
def hub(source, fetched, tmp_path, monkeypatch):
    """Stands in for the hub and its client. Returns the folder that owner/tiny downloads to."""

    def download(repo, name, revision, tqdm_class, force_download=False):
        folder = tmp_path / f"models--{repo.replace('/', '--')}"
        commit = revision or huggingface_hub.model_info(repo).sha
        path = folder / "snapshots" / commit / name
        for parent in (path.parent, folder / "refs"):
            parent.mkdir(parents=True, exist_ok=True)
        (folder / "refs" / "main").write_text(commit)
        if force_download or not path.exists():
            with tqdm_class(total=10, initial=4, desc=name) as bar:
                bar.update(6)
            fetched.append(name)
            shutil.copy(source / name, path)
        return str(path)

    def list_tree(*_, **__):
        for path in filter(lambda one: one.is_file(), source.rglob("*")):
            name = path.relative_to(source).as_posix()
            yield huggingface_hub.RepoFile(path=name, size=path.stat().st_size, oid="")

    monkeypatch.setenv("EDGESPEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: SimpleNamespace(sha=COMMIT))
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", list_tree)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return tmp_path / "models--owner--tiny" / "snapshots" / COMMIT


def fail_with(monkeypatch, error, function="model_info"):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, function, fail)


def http_error(kind, status):
    request = httpx2.Request("GET", "http://127.0.0.1")
    return kind("no", response=httpx2.Response(status, request=request))


def test_a_download_shows_progress_and_is_then_used_offline(hub, monkeypatch, capsys):
    reports = []
    assert locate("owner/tiny", lambda *report: reports.append(report)) == hub
    assert reports[-1] == ("Downloading owner/tiny model.safetensors", 10, 10)
    assert not (hub / "training_args.bin").exists()
    assert capsys.readouterr() == ("", "")
    fail_with(monkeypatch, ConnectionError())
    assert locate("owner/tiny", no_progress) == hub


@pytest.mark.parametrize("keep_bytes", [None, 0, 100])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_whatever_was_half_fetched_is_fetched(hub, source, fetched, tmp_path, name, keep_bytes):
    locate("owner/tiny", no_progress)
    shutil.rmtree(tmp_path / "cache")  # as if another program had downloaded it
    (hub / name).unlink()
    if keep_bytes is not None:
        (hub / name).write_bytes((source / name).read_bytes()[:keep_bytes])
    fetched.clear()
    assert (locate("owner/tiny", no_progress), fetched) == (hub, [name])
    assert (hub / name).read_bytes() == (source / name).read_bytes()


def test_pickled_weights_are_fetched_for_a_head_only(hub, source, fetched, monkeypatch):
    for path in [*source.glob("tokenizer*"), source / "model.safetensors"]:
        path.unlink()
    with zipfile.ZipFile(source / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", "")
    with pytest.raises(ModelError, match="has no safetensors"):
        locate("owner/model", no_progress)
    assert fetched == ["config.json"]
    (source / "config.json").write_text('{"draft_vocab_size": 32000}')
    assert (locate("owner/tiny", no_progress), fetched[-1]) == (hub, "pytorch_model.bin")
    fail_with(monkeypatch, ConnectionError())
    assert locate("owner/tiny", no_progress) == hub


def test_offline_another_program_s_download_is_used_if_it_looks_whole(hub, tmp_path, monkeypatch):
    locate("owner/tiny", no_progress)
    shutil.rmtree(tmp_path / "cache")
    (hub / "generation_config.json").unlink()
    fail_with(monkeypatch, ConnectionError())
    assert locate("owner/tiny", no_progress) == hub
    (hub / "model.safetensors").rename(hub / "model-00001-of-00002.safetensors")
    with pytest.raises(ModelError, match="Check the network"):
        locate("owner/tiny", no_progress)


def test_a_whole_model_starts_without_the_hub_and_keeps_its_edits(hub, tmp_path, monkeypatch):
    locate("owner/tiny", no_progress)
    shutil.rmtree(tmp_path / "cache")
    (hub / "chat_template.jinja").write_text("{{ messages }}\n")
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: pytest.fail("asked"))
    assert locate("owner/tiny", no_progress) == hub
    assert (hub / "chat_template.jinja").read_text() == "{{ messages }}\n"


def test_a_model_runs_without_an_extra_file_that_cannot_be_fetched(hub, monkeypatch, caplog):
    locate("owner/tiny", no_progress)
    (hub / "generation_config.json").unlink()
    fail_with(monkeypatch, OSError(30, "Read-only file system"), "hf_hub_download")
    assert locate("owner/tiny", no_progress) == hub
    assert "lacks a file. Cannot download" in caplog.text


def test_a_download_is_finished_at_the_commit_that_it_began_with(hub, fetched, monkeypatch):
    locate("owner/tiny", no_progress)
    (hub / "tokenizer.json").unlink()
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: SimpleNamespace(sha="1"))
    fetched.clear()
    assert (locate("owner/tiny", no_progress), fetched) == (hub, ["tokenizer.json"])


@pytest.mark.parametrize(
    ("model", "family", "message", "files"),
    [
        ("owner/tiny:Q8_0", "llama", "needs the llama engine.*Install it with", []),
        ("owner/tiny", "gemma2", "needs the (torch|mlx) engine.*Install it", ["config.json"]),
    ],
)
def test_no_weights_are_fetched_for_a_model_that_cannot_run(
    hub, source, fetched, monkeypatch, model, family, message, files
):
    pretend_missing(monkeypatch, "llama", "torch", "mlx")
    config = source / "config.json"
    config.write_text(config.read_text().replace('"llama"', f'"{family}"'))
    with pytest.raises(ModelError, match=message):
        prepare(model)
    assert fetched == files


def test_no_weights_are_fetched_without_a_tokenizer(hub, source, fetched):
    (source / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"has no tokenizer\.json.*GGUF"):
        prepare("owner/tiny")
    assert fetched == ["config.json"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"model_type": "next_year"}, "No engine runs.*no language model of the type 'next_year'"),
        ({"model_type": "mamba", "num_attention_heads": None}, "No engine runs.*'mamba'.*GGUF"),
        ({"model_type": "bloom"}, "No engine runs.*does not let us replace"),
        ({"model_type": "minimax", "layer_types": ["linear_attention"]}, "neither Gated DeltaNet"),
        ({"model_type": "vlm", "text_config": {"model_type": "llama"}}, "does not know 'vlm'"),
        ({"layer_types": ["compressed_attention"]}, "layers of the type 'compressed_attention'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "a draft could change the reply"),
    ],
)
def test_the_config_alone_rules_a_model_out(hub, source, fetched, edit, message):
    pytest.importorskip("transformers")
    config = source / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    with pytest.raises(ModelError, match=message):
        prepare("owner/tiny")
    assert fetched == ["config.json"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("qwen3:8b", "Ollama's names do not work here"),
        ("llama3.2", "Ollama's names do not work here"),
        ("https://ollama.com/library/qwen3", "Ollama's names do not work here"),
        ("hf.co/owner/m-GGUF:Q4_K_M", "address: owner/m-GGUF:Q4_K_M$"),
        ("https://huggingface.co/owner/m/tree/main", "address: owner/m$"),
        ("huggingface.co/owner/m/blob/main/m-Q8_0.gguf", "address: owner/m:m-Q8_0$"),
    ],
)
def test_a_name_in_another_program_s_style_is_explained(hub, monkeypatch, model, message):
    fail_with(monkeypatch, http_error(errors.RepositoryNotFoundError, 404))
    with pytest.raises(ModelError, match=message):
        prepare(model)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(errors.RepositoryNotFoundError, 404), "'owner/tiny' is neither.*spelling"),
        (http_error(errors.GatedRepoError, 403), "gated"),
        (http_error(errors.HfHubHTTPError, 503), "answered 503"),
        (httpx2.ConnectError("no route"), "no route. Check the network"),
        (errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE is set"),
        (RuntimeError("I/O error: No space left on device (os error 28)"), "set HF_HOME"),
        (OSError(28, "No space left on device"), "Free some disk space"),
        (OSError(30, "Read-only file system"), "cannot be read or written.*HF_HOME"),
    ],
)
def test_hub_failures_name_the_remedy(hub, monkeypatch, error, message):
    fail_with(monkeypatch, error)
    with pytest.raises(ModelError, match=message):
        locate("owner/tiny", no_progress)


@pytest.mark.parametrize("model", ["missing.gguf", "./missing", "/no/such/folder"])
def test_a_missing_path_is_not_looked_up_on_the_hub(hub, model):
    with pytest.raises(ModelError, match="There is no file or folder"):
        locate(model, no_progress)


def test_a_folder_without_a_model_is_reported(tmp_path):
    with pytest.raises(ModelError, match="is not a model folder"):
        prepare(str(tmp_path))


GGUFS = [
    *(
        "m-Q8_0.gguf",
        *(f"{side}-m-Q8_0.gguf" for side in ("mmproj", "mtp", "DFlash", "eagle3", "dspark")),
        *("imatrix_m.gguf", "m.imatrix.gguf"),
        "m-BF16.gguf",
        "m-f16.gguf",
        "a.Q2_K.gguf",
        "b.Q2_K.gguf",
    ),
    *(f"Q4_K_M/m-Q4_K_M-0000{part}-of-00002.gguf" for part in (2, 1)),
]


@pytest.fixture
def gguf_hub(hub, source, fetched):
    """Returns the names of the files that get downloaded."""
    shutil.rmtree(source)
    for name in GGUFS:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    return fetched


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("q8_0", GGUFS[:1]),
        ("F16", ["m-f16.gguf"]),
        ("a.Q2_K", ["a.Q2_K.gguf"]),
        ("Q4_K_M", GGUFS[:-3:-1]),
    ],
)
def test_a_gguf_model_is_fetched_by_its_quant_with_all_its_parts(gguf_hub, quant, files):
    first = locate(f"owner/m:{quant}", no_progress)
    assert (locate(f"owner/m:{quant}", no_progress), gguf_hub) == (first, files)
    assert first.as_posix().endswith(files[0])
    max(first.parent.glob("*.gguf")).unlink()
    assert (locate(f"owner/m:{quant}", no_progress), gguf_hub) == (first, [*files, files[-1]])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("owner/m", "as in owner/m:.* It has BF16, Q2_K, Q4_K_M, Q8_0, f16"),
        ("owner/m:Q5", "no GGUF file for 'Q5'"),
        ("owner/m:Q2_K", "several .* Use owner/m:a.Q2_K"),
    ],
)
def test_a_gguf_repository_says_what_it_has(gguf_hub, model, message):
    with pytest.raises(ModelError, match=message):
        locate(model, no_progress)
