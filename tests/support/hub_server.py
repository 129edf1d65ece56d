"""As much of the Hub's HTTP API as pushing and loading need, on loopback."""

import base64
import hashlib
import json
import math
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

USER, TOKEN = "tester", "hf_dummyTokenForTheLoopbackHub"


@dataclass
class Repo:
    private: bool
    gated: str | bool = False
    history: dict = field(default_factory=dict)  # the files, by commit
    branches: dict = field(default_factory=lambda: {"main": {}})
    commits: list = field(default_factory=list)  # the messages
    tokens: set = field(default_factory=set)  # of those who committed

    @property
    def files(self):
        return self.branches["main"]


@dataclass
class RateLimit:
    """A fault that refuses requests for some seconds after the first, with the header that the Hub sends."""

    seconds: float
    ends: float | None = None

    def seconds_left(self):
        self.ends = self.ends or time.monotonic() + self.seconds
        return self.ends - time.monotonic()


def digest(files):
    return hashlib.sha1(repr([(path, hash(files[path])) for path in sorted(files)]).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.requests = []  # each one's path and body
        # By a pattern of paths: a status, a list of them to use up, "drop", a RateLimit, or an Event to wait for
        self.faults = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (("Content-Length", len(data)), *headers):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def refuse(self, status, code):
        self.reply({"error": code}, status, [("X-Error-Code", code), ("Retry-After", 0)])

    def do_GET(self):
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((path, body))
        for pattern, fault in list(self.server.faults.items()):
            if re.search(pattern, path):
                if isinstance(fault, threading.Event):
                    fault.wait(60)
                elif isinstance(fault, RateLimit):
                    if (left := fault.seconds_left()) > 0:
                        return self.reply(
                            {"error": "Slow down"}, 429, [("RateLimit", f'"api";r=0;t={math.floor(left)}')]
                        )
                elif isinstance(fault, list):
                    if fault:
                        return self.refuse(fault.pop(0), "Injected")
                else:
                    return None if fault == "drop" else self.refuse(fault, "Injected")
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path == "/api/validate-yaml":
            metadata = yaml.safe_load(json.loads(body)["content"].split("---")[1]) if b"---" in body else {}
            if metadata.get("license", "mit") not in ("mit", "apache-2.0", "other"):
                return self.reply({"errors": [{"message": '"license" must be one of [apache-2.0, mit]'}]}, 400)
            return self.reply({})
        if path == "/api/whoami-v2":
            return self.reply({"name": USER, "orgs": [], "auth": {"accessToken": {"role": "write"}}})
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/([^/]+)(?:/([^/]+)(?:/(.*))?)?)?", path)
        name, action, revision, rest = (unquote(part or "") for part in match.groups()) if match else [""] * 4
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.token):
            return self.refuse(404, "RepoNotFound")
        if action == "auth-check":
            return self.reply({})
        if action == "branch":
            exists = revision in repo.branches
            repo.branches.setdefault(revision, dict(repo.files))
            return self.refuse(409, "Exists") if exists else self.reply({})
        by_commit = {digest(files): files for files in repo.branches.values()}
        files = (repo.history | by_commit | repo.branches).get(revision or "main")
        if files is None:
            return self.refuse(404, "RevisionNotFound")
        handler = {"preupload": self.preupload, "commit": self.commit, "tree": self.tree, "resolve": self.resolve}
        return handler.get(action, self.info)(name, repo, files, body or rest)

    do_HEAD = do_POST = do_GET

    def create(self, request):
        name = f"{request.get('organization') or USER}/{request['name']}"
        status = 409 if name in self.server.repos else 200
        self.server.repos.setdefault(name, Repo(bool(request.get("private")) or request.get("visibility") == "private"))
        self.reply({"url": f"{self.server.url}/{name}"}, status)

    def info(self, name, repo, files, _):
        siblings = [{"rfilename": path} for path in files]
        self.reply(
            {"id": name, "sha": digest(files), "siblings": siblings, "private": repo.private, "gated": repo.gated}
        )

    def preupload(self, name, repo, files, body):
        listed = json.loads(body)["files"]
        self.reply(
            {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in listed]}
        )

    def commit(self, name, repo, files, body):
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "header":
                repo.commits.append(value["summary"])
            elif line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            else:
                del files[value["path"]]
        repo.history[digest(files)] = dict(files)
        repo.tokens.add(self.token)
        self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{digest(files)}", "commitOid": digest(files)})

    def tree(self, name, repo, files, folder):
        inside = {path: data for path, data in files.items() if not folder or path.startswith(f"{folder}/")}
        if folder and not inside:
            return self.refuse(404, "EntryNotFound")
        oids = {path: hashlib.sha1(data).hexdigest() for path, data in inside.items()}
        return self.reply(
            [{"type": "file", "path": path, "size": len(files[path]), "oid": oids[path]} for path in oids]
        )

    def resolve(self, name, repo, files, path):
        if path not in files:
            return self.refuse(404, "EntryNotFound")
        etag = hashlib.sha1(files[path]).hexdigest()
        return self.reply(files[path], headers=[("ETag", f'"{etag}"'), ("X-Repo-Commit", digest(files))])
