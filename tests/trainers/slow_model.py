"""A model server that listens at once, and answers 503 until the file `loaded` exists."""

import http.server
import os
import sys
import threading
import time
from pathlib import Path

from psboot import client


def load():
    while not Path("loaded").exists():
        time.sleep(0.02)
    print("model loaded")
    client.ready()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/crash":
            os._exit(3)
        self.send_response(200 if Path("loaded").exists() else 503)
        self.end_headers()


server = http.server.ThreadingHTTPServer(("", int(sys.argv[1])), Handler)
with Path("servers").open("a") as file:
    print(os.environ["PSBOOT_NODE"], os.environ["CUDA_VISIBLE_DEVICES"], file=file)
threading.Thread(target=load, daemon=True).start()
server.serve_forever()
