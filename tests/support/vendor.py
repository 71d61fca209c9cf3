"""A sentiment service on the loopback interface, and a client with one kept-alive connection."""

import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests


def compute_probabilities(texts):
    positive = [(zlib.crc32(text.encode()) % 9973 + 1) / 9975 for text in texts]
    return [[1 - probability, probability] for probability in positive]


class VendorServer(ThreadingHTTPServer):
    """`choose_fault` maps a request's number and texts to a fault's name, or to None."""

    def __init__(self, choose_fault=lambda number, texts: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.choose_fault, self.requests, self.lock = choose_fault, [], threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append((self.client_address, texts))
            number = len(self.server.requests)
        fault = self.server.choose_fault(number, texts)
        if fault == "disconnect":
            self.close_connection = True
            return
        rows = compute_probabilities(texts)
        replies = {"missing row": rows[:-1], "error body": {"error": "overloaded"}}
        body = json.dumps(replies.get(fault, rows)).encode()
        self.send_response({"unavailable": 503, "rate limit": 429}.get(fault, 200))
        self.send_header("Content-Length", str(len(body)))
        if fault == "rate limit":
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def create_client(url):
    session = requests.Session()
    session.trust_env = False

    def predict(texts):
        response = session.post(url, json=texts, timeout=120)
        response.raise_for_status()
        return response.json()

    return predict
