import pytest

from tests import tiny
from tests.engines.heads import dspark_reference, eagle3_reference
from tests.engines.heads.mtp_reference import write_with_mtp


@pytest.fixture(params=["cpu", "torch"])
def engine_name(request):
    return request.param


@pytest.fixture(scope="session")
def deep_folder(tmp_path_factory):
    """A target with enough layers for EAGLE-3's usual three."""
    folder = tmp_path_factory.mktemp("deep") / "tiny"
    return tiny.write_model(folder, num_hidden_layers=eagle3_reference.TARGET_DEPTH)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory, target_folder, deep_folder):
    """For each kind of head, a target's folder and the `local_draft` for it."""
    root = tmp_path_factory.mktemp("heads")
    write_with_mtp(root / "qwen")
    eagle3 = eagle3_reference.write_checkpoint(root / "eagle3", eagle3_reference.make_tensors())
    dspark = dspark_reference.write_checkpoint(root / "dspark", target_folder)
    return {
        "mtp": (root / "qwen", "mtp"),
        "eagle3": (deep_folder, eagle3),
        "dspark": (target_folder, dspark),
    }


@pytest.fixture(params=["mtp", "eagle3", "dspark"])
def pair(request, pairs):
    return pairs[request.param]
