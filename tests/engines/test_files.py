import shutil

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import errors

from edgespec_engines.files import locate, no_progress
from edgespec_engines.loading import prepare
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
