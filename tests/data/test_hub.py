"""Data sets on the Hugging Face Hub, which a server on loopback stands for."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

from hybrid3d.config import load_config
from hybrid3d.config.contradictions import contradictions


def parquet(*texts):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": list(texts)}), file)
    return file.getvalue()


def jsonl(text, **more):
    return json.dumps({"prompt": text, **more}).encode()


CARD = b"""---
configs:
- config_name: easy
  default: true
  data_files:
  - {split: train, path: easy/train-*}
  - {split: test, path: [easy/held-out.parquet]}
- config_name: hard
  data_files: hard/**
---
"""
REPOSITORIES = {
    "lab/card": {
        "README.md": CARD,
        "easy/train-10.parquet": parquet("e3"),
        "easy/train-2.parquet": parquet("e1", "e2"),
        "easy/held-out.parquet": parquet("t1"),
        "hard/more/a.jsonl": jsonl("h1", data_source="own"),
        "unasked/huge.parquet": b"",
    },
    "lab/named": {
        "data/train.jsonl": jsonl("n1"),
        "data/test.jsonl": jsonl("n2"),
        "data/pretrained.jsonl": jsonl("no"),
    },
    "lab/plain": {"README.md": b"# Plain", "rows.jsonl": jsonl("p1"), "dataset_infos.json": b"{}"},
    "lab/tests": {"test.jsonl": jsonl("only")},
    "lab/script": {"script.py": b"raise SystemExit(9)", "train.csv": b"prompt\na"},
    "lab/subsets": {"README.md": CARD.replace(b"  default: true\n", b"")},
}
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


def files_of(repository, commit):
    changed = {"rows.jsonl": jsonl("p0")} if commit == COMMITS["v1"] else {}
    return REPOSITORIES[repository] | changed


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(path)
        if self.server.is_down:
            return self.answer(503)
        parts = path.strip("/").removeprefix("api/").split("/")
        repository = "/".join(parts[1:3])
        if repository not in REPOSITORIES:
            return self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        action, revision, *rest = parts[3:] or ["revision", "main"]
        commit = COMMITS.get(revision, revision)
        files = files_of(repository, commit)
        if action == "revision":
            return self.answer(200, json.dumps({"id": repository, "sha": commit}).encode())
        if action == "tree":
            entries = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            return self.answer(200, json.dumps(entries).encode())
        data = files["/".join(rest)]
        self.answer(200, data, **{"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


# The library reads its endpoint when it is imported, so the rows are read in a new process.
READ = """
import json, sys
from hybrid3d.config.schema import Data
from hybrid3d.data.prompts import read_prompts
from hybrid3d.errors import InputError

SHOWN = "prompt", "data_source"

def read(name):
    try:
        return read_prompts([name], -1, Data(), lambda _, row, *__: " ".join(map(row.get, SHOWN)))
    except InputError as error:
        return str(error)

print(json.dumps({name: read(name) for name in sys.argv[1:]}))
"""


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("HF_", "HUGGING"))
        }
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "*", "no_proxy": "*"}

        def read(*names):
            command = [sys.executable, "-c", READ, *names]
            return json.loads(subprocess.check_output(command, env=env, cwd=tmp_path))

        vars(server).update(asked=[], is_down=False, read=read)
        yield server
        server.shutdown()


def test_a_name_gives_the_rows_of_its_split_and_then_gives_them_from_the_cache(hub):
    expected = {
        "lab/card": ["e1 lab/card", "e2 lab/card", "e3 lab/card"],
        "lab/card:test": ["t1 lab/card"],
        "lab/card:hard/train": ["h1 own"],
        "lab/card/easy/*-2.parquet": ["e1 lab/card", "e2 lab/card"],
        "lab/card/hard": ["h1 own"],
        "lab/named:test": ["n2 lab/named"],
        "lab/named": ["n1 lab/named"],
        "lab/plain": ["p1 lab/plain"],
        "lab/plain@v1": ["p0 lab/plain"],
    }
    expected = {f"hf://datasets/{name}": rows for name, rows in expected.items()}
    assert hub.read(*expected) == expected
    assert not any("huge" in path for path in hub.asked)
    hub.is_down = True
    assert hub.read(*expected) == expected


def test_a_name_that_does_not_say_which_rows_is_refused_with_the_choices(hub):
    expected = {
        "lab/card:validation": "it has no split validation, but only train, test",
        "lab/card:medium/train": "one of its subsets easy, hard",
        "lab/subsets": "one of its subsets easy, hard",
        "lab/named/data": "of different splits",
        "lab/named/none.jsonl": "no parquet or JSON file matches none.jsonl",
        "lab/plain:test": "is of the split test",
        "lab/tests": "is of the split train",
        "lab/script": "no parquet or JSON file",
        "lab/missing": "Not Found",
        "lab": "expected hf://datasets/OWNER/NAME",
    }
    found = hub.read(*(f"hf://datasets/{name}" for name in expected))
    for (name, message), cause in zip(found.items(), expected.values(), strict=True):
        assert message.startswith(name) and cause in message


def test_a_mistyped_local_path_is_never_sent_to_the_hub(hub):
    found = hub.read(
        "lab/card", "data/trian.parquet", "hf:/datasets/lab/card", "~/lab/card", "card"
    )
    assert all(isinstance(message, str) for message in found.values())
    assert "would be hf://datasets/lab/card" in found["lab/card"]
    assert hub.asked == []


def test_validation_must_name_its_split():
    def problems(name):
        return contradictions(load_config([f"data.val_files=[hf://datasets/{name}]"]))

    assert "would be its training rows" in problems("lab/card")[0]
    assert problems("lab/card@v1:easy/test") == problems("lab/card/easy/held-*") == []
