"""Tiny real models with random weights, and a scripted OpenAI-compatible server. Nothing here needs the network."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
if not os.path.exists("/sys/class/net/lo"):
    del os.environ["GLOO_SOCKET_IFNAME"]

os.environ.pop("SSL_CERT_FILE", None)  # no test speaks TLS, and each client would read all certificates of a file
os.environ["SSL_CERT_DIR"] = os.path.dirname(__file__)

# A shell starts a background job with Ctrl-C ignored, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from helpers import make_model

    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def shallow(tmp_path_factory):
    """For whole runs. The sampler and the learner are tested on `tiny`, whose second layer reads the first one's."""
    from helpers import make_model

    return make_model(tmp_path_factory.mktemp("shallow"), num_hidden_layers=1)


@pytest.fixture(scope="session")
def warm(shallow, tmp_path_factory):
    """Knows the smithy's three actions, and guesses its rules."""
    from helpers import SMALL

    import train_sft

    out = tmp_path_factory.mktemp("warm")
    train_sft.main(train_sft.TrainSft(model=shallow, out=out, expert_episodes=800, epochs=5, lr=1e-2, **SMALL))
    return str(out)


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each figure by title, in place of its pixels, which take most of a report's time."""
    axes = {}
    monkeypatch.setattr(
        "skillforge.reporting.figures.png", lambda figure: axes.update({figure.get_suptitle(): figure.axes[0]}) or b""
    )
    monkeypatch.setattr("skillforge.reporting.figures.save_for_paper", lambda *_: None)
    return axes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # which keeps a connection for the next call
    disable_nagle_algorithm = True
    wbufsize = -1

    def send(self, status, body, headers=None):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        for name, value in ({"retry-after-ms": "1"} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.server.headers.append(self.headers.items())
        self.send(200, {"object": "list", "data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.keys.append(self.headers["Authorization"])
        self.server.headers.append(self.headers.items())
        answer = self.server.objection(request) or self.server.answer(request["messages"])
        if isinstance(answer, tuple):
            self.send(*answer)
        elif isinstance(answer, int):
            self.send(answer, {"error": {"message": f"refused {self.headers['Authorization']}"}})
        else:
            message = answer if isinstance(answer, dict) else {"content": answer}
            choice = {"message": {"role": "assistant"} | message, "finish_reason": "stop"}
            self.send(200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # at the default of 5, concurrent calls wait a second to be tried again


def serve():
    """Set `answer` to a function from messages to a text, a message, an HTTP status, or (status, body, headers).

    `objection` comes first: it sees the whole request, and gives such an answer or None.
    """
    server = Server(("127.0.0.1", 0), Handler)
    server.requests, server.models, server.url = [], ["only"], f"http://127.0.0.1:{server.server_port}/v1"
    server.keys, server.headers = [], []
    server.objection = lambda request: None
    server.answer = lambda messages: f"Rule: Try the bath of number {sum(map(ord, messages[0]['content']))}."
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


api = pytest.fixture(serve, name="api")
other_api = pytest.fixture(serve, name="other_api")
