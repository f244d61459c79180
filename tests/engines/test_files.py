import shutil

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import errors

from edgespec_engines.files import no_progress
from edgespec_engines.loading import locate, prepare
from edgespec_protocols.errors import ModelError
from tests import tiny


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub. Returns the folder that its one model downloads to."""
    source, snapshot = tiny.write_model(tmp_path / "source"), tmp_path / "snapshot"
    (source / "training_args.bin").touch()
    snapshot.mkdir()

    def download(repo, name, tqdm_class):
        with tqdm_class(total=10, initial=4, desc=name) as bar:
            bar.update(6)
        return shutil.copy(source / name, snapshot)

    def cached(repo, name):
        return str(snapshot / name) if (snapshot / name).exists() else None

    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda _: [f.name for f in source.iterdir()]
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return snapshot


def fail_with(monkeypatch, error):
    def fail(_):
        raise error

    monkeypatch.setattr(huggingface_hub, "list_repo_files", fail)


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


def test_an_unfinished_download_is_completed(hub):
    locate("owner/tiny", no_progress)
    (hub / "model.safetensors").rename(hub / "model-00001-of-00002.safetensors")
    assert (locate("owner/tiny", no_progress) / "model.safetensors").exists()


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
        "mmproj-m-Q8_0.gguf",
        "m-BF16.gguf",
        "m-f16.gguf",
        "a.Q2_K.gguf",
        "b.Q2_K.gguf",
    ),
    *(f"Q4_K_M/m-Q4_K_M-0000{part}-of-00002.gguf" for part in (2, 1)),
]


@pytest.fixture
def gguf_hub(tmp_path, monkeypatch):
    """Returns the names of the files that get downloaded."""
    names = []

    def download(repo, name, tqdm_class):
        path = tmp_path / "models--owner--m/snapshots/0" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        names.append(name)
        return str(path)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: GGUFS)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return names


@pytest.mark.parametrize(
    ("quant", "files"),
    [("q8_0", GGUFS[:1]), ("F16", GGUFS[3:4]), ("a.Q2_K", GGUFS[4:5]), ("Q4_K_M", GGUFS[:-3:-1])],
)
def test_a_gguf_model_is_fetched_by_its_quant_with_all_its_parts(gguf_hub, quant, files):
    first = locate(f"owner/m:{quant}", no_progress)
    assert (locate(f"owner/m:{quant}", no_progress), gguf_hub) == (first, files)
    assert first.as_posix().endswith(files[0])
    max(first.parent.glob("*.gguf")).unlink()
    assert (locate(f"owner/m:{quant}", no_progress), gguf_hub) == (first, files * 2)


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
