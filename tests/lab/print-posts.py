#!/usr/bin/env python3
"""Takes every POST on a port of the loopback, and prints its body as a line. Usage: print-posts.py PORT"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        print(self.rfile.read(int(self.headers["content-length"])).decode(), flush=True)
        self.send_response_only(200)
        self.end_headers()


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
