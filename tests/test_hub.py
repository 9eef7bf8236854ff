"""A model that the Hub does not supply gets a message with the real cause. The Hub here is a local server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download, hf_hub_download, hf_hub_url

from shardparity import UsageError
from shardparity.catalog.checkpoints import load_checkpoint
from shardparity.catalog.resolve import resolve
from shardparity.config.settings import Settings
from shardparity.results import revisions
from shardparity.results.sources import Sources

CONFIG = json.dumps({"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 9}).encode()
GATED, FORBIDDEN, UNKNOWN = (403, "GatedRepo"), (403, ""), (404, "RepoNotFound")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answer = self.server.files.get(self.path.rpartition("/")[2], self.server.others)
        (status, code), body = ((200, ""), answer) if isinstance(answer, bytes) else (answer, b"")
        self.send_response(status)
        headers = {
            "X-Repo-Commit": "a" * 40,
            "ETag": f'"{len(body)}"',
            "Content-Length": len(body),
            "X-Error-Code": code,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.others = {}, (404, "EntryNotFound")
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        # Before 1.0, the client has a copy of its own.
        for module in (constants, file_download):
            template = url + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert hf_hub_url("someone/model", "config.json").startswith(url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        # transformers 4 has its own.
        monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(folder / "hub"), raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        # The client waits between its tries.
        monkeypatch.setattr("time.sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def refusal(**settings):
    with pytest.raises(UsageError) as refused:
        load_checkpoint(resolve("someone/model", None, Settings(**settings)).specs[0], None)
    return str(refused.value)


@pytest.mark.parametrize("has_a_config", [False, True])
@pytest.mark.parametrize(
    ("answer", "words"),
    [(GATED, "is gated"), ((401, "GatedRepo"), "is gated"), (FORBIDDEN, "forbids"), ((503, ""), "HTTP 503")],
)
def test_a_refusal_is_named(hub, has_a_config, answer, words):
    hub.files, hub.others = {"config.json": CONFIG} if has_a_config else {}, answer
    message = refusal()
    assert words in message
    assert ("the weights" if has_a_config else "the config") in message


def test_only_a_model_that_the_hub_does_not_know_is_unknown(hub):
    hub.others = UNKNOWN
    assert refusal().startswith("unknown model")


@pytest.mark.parametrize("settings", [{}, {"trust_pickles": True}, {"layers": 1}], ids=str)
@pytest.mark.parametrize("cached", ["config.json", "model.safetensors.index.json"])
def test_weights_that_are_missing_while_offline_are_named(hub, monkeypatch, cached, settings):
    index = {"metadata": {}, "weight_map": {"wte.weight": "model-1.safetensors"}}
    hub.files = {"config.json": CONFIG, "model.safetensors.index.json": json.dumps(index).encode()}
    for name in {"config.json", cached}:
        hf_hub_download("someone/model", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "the cache lacks the weights, and the Hub is switched off" in refusal(**settings)


def test_a_hub_that_does_not_answer_is_named(hub):
    hub.shutdown()
    hub.server_close()
    assert "the Hub cannot be reached" in refusal()


def test_trust_is_advised_only_where_there_is_a_pickle(hub):
    hub.files = {"config.json": CONFIG}
    assert "has no model.safetensors" in refusal()
    hub.files["pytorch_model.bin"] = b"a pickle"
    assert "--trust-pickles" in refusal()


def test_a_new_revision_is_a_change_for_a_resumed_run(hub):
    hub.files = {"config.json": CONFIG, "main": json.dumps({"id": "someone/model", "sha": "a" * 40}).encode()}
    source = revisions.source_of(hf_hub_download("someone/model", "config.json"))
    (earlier := Sources()).add({source: None})
    assert Sources().changed_since(earlier.digests) == []
    hub.files["main"] = hub.files["main"].replace(b"aa", b"bb")
    assert Sources().changed_since(earlier.digests) == ["hf://models/someone/model"]
    del hub.files["main"]
    assert Sources().changed_since(earlier.digests) == []
