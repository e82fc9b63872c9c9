"""A loopback stand-in for W&B's server: as much as the real client needs for runs, agents, views and artifacts."""

import gzip
import http.server
import json
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

KEY = "0" * 40


@dataclass
class Run:
    facts: dict = field(default_factory=dict)
    """What the client has said of it, such as `groupName` and `config`."""
    streams: dict = field(default_factory=dict)
    exit_code: int | None = None

    def lines(self, name):
        return self.streams.get(f"wandb-{name}", [])

    @property
    def history(self):
        return [json.loads(line) for line in self.lines("history.jsonl")]

    @property
    def summary(self):
        return json.loads(self.lines("summary.json")[-1]) if self.lines("summary.json") else {}

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.facts["config"]).items()}


@dataclass
class Artifact:
    id: str
    name: str
    version: int
    digest: str
    files: list = field(default_factory=list)
    state: str = "PENDING"


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128  # The client uploads many files at once.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.files, self.requests = {}, {}, []
        self.received = []
        """Every request's path and body."""
        self.sweep, self.commands = "", []
        """A sweep file's text, and what its agent is told to do."""
        self.refuses = False
        self.views, self.alerts, self.artifacts, self.uses = {}, [], [], set()
        """Only models count as artifacts here. A use is a run's id with an artifact's."""

    def handle_error(self, request, address):
        """A client that is killed breaks its connections."""

    def answer(self, operation, given):
        """The data for a GraphQL operation. The client does without those that are not here."""
        project = {"id": "p", "name": given.get("project"), "entity": {"id": "e", "name": "team"}}
        upload = {"id": "f", "uploadUrl": f"{self.url}/files/artifact", "uploadHeaders": []}
        if (found := self._about_models(operation, given)) is not None:
            return found
        match operation:
            case "View":
                edges = [{"node": view} for name, view in self.views.items() if name == given["viewName"]]
                return {"project": {"allViews": {"edges": edges}}}
            case "UpsertView2":
                earlier = self.views.get(given["name"], {"id": None, "saves": 0})
                assert given.get("id") == earlier["id"] and given["type"] == "project-view"
                view = given | {"id": f"view-{given['name']}", "saves": earlier["saves"] + 1}
                self.views[given["name"]] = view
                return {"upsertView": {"view": view, "inserted": not earlier["id"]}}
            case "NotifyScriptableRunAlert":
                self.alerts.append(given)
                return {"notifyScriptableRunAlert": {"success": True}}
            case "Viewer" | "GetViewer" | "GetDefaultEntity":
                viewer = {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
                return {"viewer": viewer}
            case "RunResumeStatus":
                return {"model": project | {"bucket": self._status(given["name"])}}
            case "UpsertBucket":
                name = given.get("name") or given["id"]
                run = self.runs.setdefault(name, Run())
                run.facts |= {key: value for key, value in given.items() if value is not None}
                bucket = {"id": name, "name": name, "displayName": run.facts.get("displayName"), "project": project}
                return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.history)}}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": f"{self.url}/files/{name}"} for name in given["files"]]
                return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact":
                return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
            case "CreateArtifactManifest":
                return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": upload}}}
            case "ClientIDMapping":
                return {"clientIDMapping": {"serverID": "a"}}
            case "SweepWithRuns":
                return {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "agent"}}}
            case "Heartbeat":
                commands, self.commands = self.commands, []
                return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        return {}

    def _about_models(self, operation, given):
        """Answers what concerns a model's artifact, with the fields that the client's own queries ask for."""
        given = given.get("input", given)
        if operation == "CreateArtifact" and given["artifactTypeName"] == "model":
            name = given["artifactCollectionName"]
            version = sum(model.name == name for model in self.artifacts)
            self.artifacts.append(model := Artifact(f"model-{len(self.artifacts)}", name, version, given["digest"]))
            return {"createArtifact": {"artifact": {"id": model.id, "state": "PENDING", "artifactSequence": {}}}}
        if operation == "ArtifactMembershipByName":
            model = self._named(*given["name"].split(":"))
            return {"project": {"artifactCollectionMembership": model and self._membership(model)}}
        if operation == "GetArtifactMembershipFileUrls":
            model = self._named(given["collection"], given["alias"])
            nodes = ({"name": name, "directUrl": f"{self.url}/files/{model.id}/{name}"} for name in model.files)
            files = {"pageInfo": {"hasNextPage": False, "endCursor": None}, "edges": [{"node": n} for n in nodes]}
            return {
                "project": {
                    "artifactCollection": {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
                }
            }
        files = given.get("artifactFiles", [given])
        wanted = files[0].get("artifactID", given.get("id"))
        if not (model := next((model for model in self.artifacts if model.id == wanted), None)):
            return None
        manifest = {"id": "f", "uploadUrl": f"{self.url}/files/{model.id}/manifest", "uploadHeaders": []}
        match operation:
            case "CreateArtifactManifest":
                return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": manifest}}}
            case "CreateArtifactFiles":
                model.files += [file["name"] for file in files]
                urls = (f"{self.url}/files/{model.id}/{file['name']}" for file in files)
                nodes = ({"uploadUrl": url, "uploadHeaders": [], "artifact": {"id": model.id}} for url in urls)
                return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}
            case "CommitArtifact":
                model.state = "COMMITTED"
                return {"commitArtifact": {"artifact": {"id": model.id, "digest": model.digest}}}
            case "ArtifactByID":
                return {"artifact": self._membership(model)["artifact"]}
            case "FetchArtifactManifest":
                return {"artifact": {"currentManifest": {"file": {"directUrl": manifest["uploadUrl"]}}}}
            case "UseArtifact":
                self.uses.add((given["runName"], model.id))
                return {"useArtifact": {"artifact": {"id": model.id}}}
        return None

    def _named(self, name, alias):
        matching = [
            model for model in self.artifacts if model.name == name and alias in ("latest", f"v{model.version}")
        ]
        return matching[-1] if matching else None

    def _membership(self, model):
        project = {"id": "p", "internalId": "p", "name": "kireji", "entity": {"name": "team"}}
        collection = {"__typename": "ArtifactSequence", "name": model.name, "project": project}
        shared = {"id": model.id, "versionIndex": model.version, "createdAt": "2026-01-01T00:00:00", "aliases": []}
        artifact = shared | dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt"))
        artifact |= {
            "artifactSequence": collection,
            "artifactType": {"name": "model"},
            "state": model.state,
            "tags": [],
        }
        artifact |= {"ttlDurationSeconds": 0, "ttlIsInherited": True, "size": 1, "digest": model.digest, "fileCount": 3}
        return shared | {"artifactCollection": collection, "artifact": artifact}

    def _status(self, name):
        if not (run := self.runs.get(name)):
            return None
        return {
            "id": name,
            "name": name,
            "config": run.facts.get("config", "{}"),
            "tags": run.facts.get("tags", []),
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps(run.lines("history.jsonl")[-1:]),
            "eventsLineCount": len(run.lines("events.jsonl")),
            "eventsTail": "[]",
            "logLineCount": 0,
        }

    def stream(self, name, message):
        """Each chunk says at which line it begins, and replaces whatever was there."""
        run = self.runs[name]
        for file, chunk in message.get("files", {}).items():
            lines, start = run.streams.setdefault(file, []), chunk["offset"]
            lines[start : start + len(chunk["content"])] = chunk["content"]
        run.exit_code = message.get("exitcode", run.exit_code)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._body()
        if self.server.refuses:
            self.send_error(401)
        elif self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            self._reply({"data": self.server.answer(operation, request.get("variables") or {})})
        else:
            if self.path.endswith("/file_stream"):
                self.server.stream(self.path.split("/")[-2], json.loads(body))
            self._reply({})

    def do_GET(self):
        self.server.requests.append(self.path)
        self._send(self.server.files[unquote(self.path.removeprefix("/files/"))])

    def do_PUT(self):
        self.server.files[unquote(self.path.removeprefix("/files/"))] = self._body()
        self._reply({})

    def _body(self):
        self.server.requests.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received.append(self.path.encode() + body)
        return body

    def _reply(self, content):
        self._send(json.dumps(content).encode())

    def _send(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
