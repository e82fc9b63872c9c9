"""Shards on `gs://`: the real gcsfs client, against a loopback stand-in for Google's storage."""

import http.server
import json
import re
import struct
import threading
import zlib
from urllib.parse import unquote, urlsplit

import fsspec
import google_crc32c
import pytest
from etils import epath
from gcsfs.core import GCSFileSystem

from kireji.data.formats.images import BadFile
from kireji.data.formats.records import Shards


class Storage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        name = unquote(url.path.partition("/o/")[2])
        content, status = self.server.objects.get(name), 200
        if self.server.refuses or content is None:
            status = 401 if self.server.refuses else 404
            body = json.dumps({"error": {"code": status, "message": "Not for you"}}).encode()
        elif "alt=media" in url.query:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            body, status = content[first : last + 1], 206
        else:
            facts = {"name": name, "bucket": "bucket", "size": len(content), "crc32c": zlib.crc32(content)}
            body = json.dumps({key: str(value) for key, value in facts.items()}).encode()
        self.server.sent.append(len(body))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def bucket(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        server.objects, server.sent, server.refuses = {}, [], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # Anonymous, so that it looks for no credentials, and the plain client, which asks only this address.
        client = GCSFileSystem(token="anon", endpoint_url=f"http://127.0.0.1:{server.server_port}")
        client.retries = 1
        monkeypatch.setattr(fsspec, "filesystem", {"gs": client}.__getitem__)
        yield server
        server.shutdown()


def framed(label):
    """One TFRecord, written from the format's description."""
    from tensorflow_datasets.proto import tf_example_pb2

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    example = tf_example_pb2.Example()
    example.features.feature["label"].int64_list.value.append(label)
    example.features.feature["image"].bytes_list.value.append(bytes([label]) * 5000)
    record = example.SerializeToString(deterministic=True)
    return checked(struct.pack("<Q", len(record))) + checked(record)


def records_of(bucket, labels):
    bucket.objects["shard"] = b"".join(map(framed, labels))
    return Shards([epath.Path("gs://bucket/shard")])


@pytest.mark.slow
def test_a_record_costs_one_request_for_its_own_bytes(bucket):
    records = records_of(bucket, range(100))
    bucket.sent.clear()
    assert records.read(57) == {"label": 57, "image": bytes([57]) * 5000}
    assert bucket.sent == [len(framed(57)) - 12]


def test_a_shard_replaced_by_one_of_the_same_size_is_indexed_again(bucket):
    assert records_of(bucket, [1, 2]).labels.tolist() == [1, 2]
    assert records_of(bucket, [2, 1]).labels.tolist() == [2, 1]


def test_a_failed_read_names_the_shard(bucket):
    records = records_of(bucket, [1, 2, 3])
    bucket.objects["shard"] = bucket.objects["shard"][:-9]
    with pytest.raises(BadFile, match="gs://bucket/shard: it is truncated"):
        records.read(2)
    bucket.refuses = True
    with pytest.raises(BadFile, match="gs://bucket/shard: Not for you"):
        records.read(0)
