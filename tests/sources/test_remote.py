"""HTTP and S3, against servers on loopback."""

import collections
import functools
import http.server
import threading

import pytest

from gpucache import DataError
from gpucache.sources import storage
from tests.support.data import answers, build, contents, rejections, visualglm_rows, write_jsonl


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves `tmp_path`. A path under /flaky fails twice, under /down always, and under /stalled hangs."""
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(storage, "RETRY_PAUSES", (0, 0, 0))
    requests, finished = collections.Counter(), threading.Event()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            requests[self.path] += 1
            if self.path.startswith("/stalled"):
                return finished.wait(60) and None
            if self.path.startswith("/down") or (self.path.startswith("/flaky") and requests[self.path] <= 2):
                return self.send_error(503)
            self.path = self.path.removeprefix("/flaky")
            return super().send_head()

        def log_message(self, *message):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        finished.set()
        server.shutdown()


def test_a_manifests_urls_are_not_fetched_without_the_option(tmp_path, web):
    address, requests = web
    rows = [{**row, "img": f"{address}/{row['img']}"} for row in visualglm_rows(tmp_path, 2)]
    with pytest.raises(DataError, match="--allow-urls"):
        build(tmp_path, rows)
    assert not requests
    assert contents(build(tmp_path, rows, allow_urls=True))[1][2] == [(tmp_path / "1.jpg").read_bytes()]


def test_a_url_is_sent_as_it_is_spelled_and_without_the_options_of_s3(tmp_path, web):
    address, requests = web
    (row,) = visualglm_rows(tmp_path, 1)
    (tmp_path / "0.jpg").rename(tmp_path / "a 猫.jpg")
    for_s3 = {"key": "dummy", "endpoint_url": address, "client_kwargs": {"region_name": "nowhere"}}
    rows = [{**row, "img": f"{address}/a 猫.jpg?signature=a%2Fb%3D"}]
    assert len(contents(build(tmp_path, rows, allow_urls=True, storage_options=for_s3))) == 1
    assert set(requests) == {"/a%20%E7%8C%AB.jpg?signature=a%2Fb%3D"}


def test_a_manifest_and_its_images_over_http(tmp_path, web):
    local = build(tmp_path, visualglm_rows(tmp_path, 5), out="local")
    assert contents(build(tmp_path, f"{web[0]}/train.jsonl", workers=2)) == contents(local)


def test_retries_are_bounded_and_a_stalled_server_times_out(tmp_path, web, monkeypatch):
    address, requests = web
    monkeypatch.setattr(storage, "TIMEOUT_SECONDS", 0.3)
    (row,) = visualglm_rows(tmp_path, 1)
    rows = [{**row, "img": f"{address}/{place}/0.jpg"} for place in ("flaky", "down", "stalled", "absent")]
    cache = build(tmp_path, rows, allow_urls=True, max_rejected=1)
    assert [each["reason"].split(":")[0] for each in rejections(cache)] == [
        "unreadable image",
        "unreadable image",
        "missing image",
    ]
    assert requests["/down/0.jpg"] <= 8


@pytest.mark.slow
def test_a_manifest_and_its_images_on_s3(tmp_path, capsys):
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        options = {
            "key": "test",
            "secret": "not-a-secret",
            "endpoint_url": "http://{}:{}".format(*server.get_host_and_port()),
        }
        rows = visualglm_rows(tmp_path / "data", 21)
        write_jsonl(tmp_path / "data/train.jsonl", rows)
        (tmp_path / "data/20.jpg").unlink()
        bucket = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        bucket.mkdir("bucket")
        bucket.put(str(tmp_path / "data"), "bucket/data", recursive=True)
        for _ in range(2):
            cache = build(
                tmp_path, "s3://bucket/data/*.jsonl", storage_options=options, workers=2, quiet=False
            )
    finally:
        server.stop()
    assert "up to date" in capsys.readouterr().out
    assert answers(cache) == [row["label"] for row in rows[:20]]
    assert "s3://bucket/data/20.jpg" in rejections(cache)[0]["reason"]
    assert not any(b"not-a-secret" in path.read_bytes() for path in cache.iterdir())
