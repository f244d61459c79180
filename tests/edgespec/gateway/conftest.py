import pytest

from tests.styles import STYLES


@pytest.fixture
def port(start_gateway, url):
    return start_gateway(url, "key", ["app://editor"])


@pytest.fixture
def scripted(serve, start_gateway):
    """Starts a gateway to a model that thinks, calls tools and says these texts in turn.

    Returns its port, and the prompts that the model gets.
    """

    def start(*texts, template=STYLES["json"], **settings):
        url, prompts = serve(template, *texts, **settings)
        return start_gateway(url, "key"), prompts

    return start
