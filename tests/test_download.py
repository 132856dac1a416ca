"""A first download, from a mirror on loopback that answers for a missing file with a bare status."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from building import ROOT


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = ROOT / "data/tiny" / self.path.rpartition("/")[2]
        found = self.path.startswith("/lab/tiny/resolve/") and path.is_file()
        data = path.read_bytes() if found else b""
        self.send_response(200 if found else self.server.refusal)
        self.send_header("Content-Length", str(len(data)))
        if found:
            self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
            self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.mark.parametrize("refusal", [403, 404])
def test_a_missing_optional_file_is_not_a_missing_model(tmp_path, refusal):
    def prepare(name):
        program = "import sys; from powerinfer2_lab.cli.main import main; sys.exit(main())"
        command = [sys.executable, "-c", program, "prepare", name, "--json"]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.refusal = refusal
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "PI2LAB_CACHE": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        known, unknown = prepare("lab/tiny"), prepare("lab/other")
        server.shutdown()
    assert known.returncode == 0 and "6.0 MiB to download" in known.stderr, known.stderr
    assert json.loads(known.stdout)["model"] == "lab/tiny, q4_0"
    assert unknown.returncode == 2 and "Check the spelling" in unknown.stderr
