import http.client
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from urllib.parse import urlsplit

import cv2
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import TWO_SQUARES, build_command, start_process

TWO_SQUARES_PNG = cv2.imencode(".png", TWO_SQUARES)[1].tobytes()
TIMEOUT_SECONDS = 120


class ServerClient:
    def __init__(self, url, process=None):
        self.logged_url, self.process, self.port = url, process, urlsplit(url).port
        self.url = f"http://127.0.0.1:{self.port}"

    def get(self, path, **arguments):
        return requests.get(self.url + path, timeout=TIMEOUT_SECONDS, **arguments)

    def post(self, path="/v1/detect", data=TWO_SQUARES_PNG, **arguments):
        return requests.post(self.url + path, data, timeout=TIMEOUT_SECONDS, **arguments)

    def post_form(self, path, image=TWO_SQUARES_PNG, filename="scene.png", fields=None, **arguments):
        return self.post(path, fields, files={"image": (filename, image)}, **arguments)

    def start_request(self, path="/v1/detect", body=TWO_SQUARES_PNG, sent_bytes=None):
        """Send the headers and the first `sent_bytes` of `body`, and return the open connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        connection.request("POST", path, body[:sent_bytes], {"Content-Length": str(len(body))})
        return connection

    def read_metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def start_server(*arguments, environment=None):
    """Run the command in an empty directory, and assert afterwards that it wrote no file and logged no error."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as stderr:
        variables = {name: value for name, value in os.environ.items() if name != "API_KEY"} | (environment or {})
        options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True, "cwd": directory, "env": variables}
        with start_process(build_command("--serve", 0, *arguments), **options) as process:
            line = next((line for line in process.stdout if line.startswith("Serving")), None)
            if line:
                yield ServerClient(re.search(r"http://\S+", line)[0], process)
        stderr.seek(0)
        assert stderr.read() == "" and line
        assert os.listdir(directory) == []
