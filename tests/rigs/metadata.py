"""A mock of EC2's instance metadata service (IMDSv2), on loopback."""

import http.server
import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from tests.rigs.servers import serving

_TOKEN = "made-up"


@contextmanager
def metadata_service(script):
    """Yield its URL and what is left of `script`, which has the answer to each question about a spot notice.

    An answer is "notice", a status, other text to send, or None to hang up. The last is repeated.
    """
    left = list(script)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            proper = self.path == "/latest/api/token" and "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
            self.answer(_TOKEN if proper else 400)

        def do_GET(self):
            if self.headers["X-aws-ec2-metadata-token"] != _TOKEN:
                self.answer(401)
            elif self.path != "/latest/meta-data/spot/instance-action":
                self.answer(404)
            else:
                self.answer(left.pop(0) if left else script[-1])

        def answer(self, what):
            if what == "notice":
                end = datetime.now(UTC) + timedelta(seconds=100)
                what = json.dumps({"action": "terminate", "time": f"{end:%Y-%m-%dT%H:%M:%SZ}"})
            if isinstance(what, int):
                self.send_error(what)
            elif what is not None:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(what.encode())

        def log_message(self, *_):
            pass

    with serving(Handler) as url:
        yield url, left
