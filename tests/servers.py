"""Real servers on loopback, for the tests of remote sources and outputs."""

import contextlib
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(SimpleHTTPRequestHandler):
    """Serves a folder with ranges, PUT and DELETE; the server's attributes make it misbehave."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        if self.was_redirected():
            return None
        if server.refusal:
            return self.send_error(server.refusal)
        if path.is_dir() and server.listing == "refused":
            return self.send_error(403)
        if path.is_dir() and server.listing == "page":
            return self.copyfile(self.list_directory(path), self.wfile)
        if not path.is_file():
            return self.send_error(404)
        size = path.stat().st_size
        wanted = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(wanted[1]), min(int(wanted[2]) + 1, size)) if wanted else (0, size)
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(stop - start))
        self.send_header("ETag", str(path.stat().st_mtime_ns))
        self.end_headers()
        if self.command == "GET":
            server.requests += 1
            if stop - start > 100_000 and server.drops > 0:
                server.drops -= 1
                stop, self.close_connection = (start + stop) // 2, True
            server.sent += stop - start
            with path.open("rb") as file, contextlib.suppress(ConnectionError):
                file.seek(start)
                self.wfile.write(file.read(stop - start))
        return None

    def do_PUT(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), Path(self.translate_path(self.path))
        if not self.was_redirected():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(body)
            self.answer(201)

    def do_DELETE(self):
        Path(self.translate_path(self.path)).unlink()
        self.answer(204)

    def was_redirected(self):
        self.server.heard += f"{self.path}\n{self.headers}"
        if redirect := self.server.redirect(self.command, self.path):
            self.answer(redirect[0], Location=redirect[1])
        return bool(redirect)

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": "0", **headers}.items():
            self.send_header(name, value)
        self.end_headers()


@contextlib.contextmanager
def web_server(folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=folder))
    vars(server).update(ranges=True, refusal=None, drops=0, sent=0, requests=0, host=f"127.0.0.1:{server.server_port}")
    vars(server).update(listing=None, redirect=lambda method, path: None, heard="")
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def s3_server():
    """Gives the `storage_options` for a server that has the bucket `weights`."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        url = "http://{}:{}".format(*server.get_host_and_port())
        options = {"key": "ACCESSKEY", "secret": "SECRETKEY", "endpoint_url": url}
        options["client_kwargs"] = {"region_name": "us-east-1"}
        s3fs.S3FileSystem(**options).call_s3("create_bucket", Bucket="weights")
        yield options
    finally:
        server.stop()
