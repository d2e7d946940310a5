"""A hub on loopback, which answers as the real one does for a gated model."""

import http.server
import threading

import pytest
from huggingface_hub import constants

import jaxemb


class GatedHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(self.server.status)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("status", [401, 403], ids=["logged out", "terms not accepted"])
def test_a_gated_model_says_how_to_get_it(tmp_path, monkeypatch, status):
    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        hub.status = status
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        address = (
            f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        )
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        advice = r"Accept its terms at https://huggingface.co/owner/gated, .* `hf auth login`"
        with pytest.raises(jaxemb.JaxembError, match=advice):
            jaxemb.load("owner/gated")
        hub.shutdown()
