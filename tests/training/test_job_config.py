import pytest

from jaxemb.pretraining.run_config import RunConfig


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", ["a", ["a", "b"], {"news": ["a", "b"], "web": "c"}])
def test_sources_are_stored_as_given_with_no_warning(names):
    config = RunConfig.read("bert-tiny", {"data.eval": names})
    assert config.model_dump(mode="json")["data"]["eval"] == names
