"""Runs at an s3:// URL, on an S3 server that the test starts on loopback."""

import json
import subprocess
import sys
import time
import uuid
from pathlib import Path

import boto3
import pandas as pd
import pytest
import torch
from moto.server import ThreadedMotoServer

import distprobe
from distprobe import ConfigError, DistprobeWarning, InputError, cli
from distprobe.format.remote import mirror
from distprobe.probe.output import rank, uploading
from tests.probe.jobs import Toy, attach, train


class Server:
    def __init__(self):
        self.port = 0
        self.start()
        self.bucket = uuid.uuid4().hex
        self.client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{self.port}")
        self.client.create_bucket(Bucket=self.bucket)
        self.options = f"?scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{self.port}"
        self.url = f"s3://{self.bucket}/runs/a{self.options}"

    def start(self):
        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()
        self.port = self._server.get_host_and_port()[1]

    def stop(self):
        self._server.stop()
        self._server._server.server_close()

    def names(self):
        listed = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", ())
        return [each["Key"].removeprefix("runs/a/") for each in listed]


@pytest.fixture
def server(tmp_path, monkeypatch):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    settings = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_RETRY_MODE": "standard",
        "no_proxy": "127.0.0.1",
        "DISTPROBE_CACHE": str(tmp_path / "node-0"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(uploading, "INTERVAL", 0.05)
    monkeypatch.setattr(mirror, "_LISTING_SHARE", float("inf"))
    monkeypatch.setattr(mirror, "_LEAST_PAUSE", 0)
    monkeypatch.chdir(tmp_path)
    started = Server()
    yield started
    started.stop()


def job():
    model = Toy(depth=1)
    return model, torch.optim.Adam(model.parameters())


def steps(url):
    query = "SELECT DISTINCT attempt, step FROM shards ORDER BY ALL"
    return [tuple(row.values()) for row in distprobe.open_run(url).sql(query).to_pylist()]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_run_restarts_on_another_node_and_every_reader_takes_its_url(
    server, tmp_path, monkeypatch, capsys
):
    model, optimizer = job()
    for node in range(2):
        monkeypatch.setenv("DISTPROBE_CACHE", str(tmp_path / f"node-{node}"))
        with attach(model, optimizer, server.url, {"params": {"tensors": True}}, merge="auto"):
            weight = model.head.weight.detach().clone()
            train(model, optimizer, first=2 * node)
        assert not [*tmp_path.glob(f"node-{node}/spool/**/*.parquet")]
        assert f"distprobe merge '{server.url}'" in capsys.readouterr().err
        monkeypatch.setenv("DISTPROBE_CACHE", str(tmp_path / "laptop"))
        assert steps(server.url) == [(0, 0), (0, 1), (1, 2), (1, 3)][: 2 + 2 * node]
    found = distprobe.open_run(server.url).tensor("head.weight", step=2, kind="param")
    assert (found == weight.numpy()).all()
    for command in ("merge", "show", "watch"):
        assert cli.main([command, server.url]) == 0
    server.client.download_file(server.bucket, "runs/a/summary.parquet", "summary.parquet")
    assert set(pd.read_parquet("summary.parquet")["step"]) == {0, 1, 2, 3}
    assert cli.main(["steer", server.url, "steps=5"]) == 2
    assert "cannot steer" in capsys.readouterr().err
    assert not list(tmp_path.glob("s3*"))


def test_the_job_trains_through_an_outage_and_loses_no_row(server, monkeypatch):
    monkeypatch.setattr(uploading, "PATIENCE", 0)
    model, optimizer = job()
    with pytest.warns(DistprobeWarning, match="cannot reach .* so files wait in") as caught:
        probe = attach(model, optimizer, server.url, "grads")
        server.stop()
        train(model, optimizer)
        probe._session().output.writer.flush_soon()
        wait_for(lambda: caught and list(probe.run_dir.rglob("*.parquet")))
    server.start()
    wait_for(lambda: any(name.startswith("shards/") for name in server.names()))
    server.stop()
    train(model, optimizer, first=2)
    monkeypatch.setattr(rank, "_UPLOAD_TIMEOUT", 0.2)
    with pytest.warns(DistprobeWarning, match="goes up when this rank next joins"):
        probe.close()
    probe._session().output._uploader._thread.join()
    server.start()
    monkeypatch.setattr(rank, "_UPLOAD_TIMEOUT", 60)
    with attach(model, optimizer, server.url, "grads"):
        train(model, optimizer, steps=1, first=4)
    assert steps(server.url) == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 4)]


def test_a_command_is_probed_into_a_url_and_uploads_as_it_exits(server, tmp_path):
    script = "import torch; m = torch.nn.Linear(2, 1); o = torch.optim.SGD(m.parameters(), 0.1)\n"
    Path("train.py").write_text(script + "m(torch.ones(2)).backward(); o.step()")
    command = ["run", "+probe=grads", f"run_dir={server.url}", "--", sys.executable, "train.py"]
    ended = subprocess.run(
        [sys.executable, "-m", "distprobe", *command], capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 0 and f"distprobe merge '{server.url}'" in ended.stderr, ended.stderr
    assert steps(server.url) == [(0, 0)]
    record = server.client.get_object(
        Bucket=server.bucket, Key="runs/a/attempts/0000/rank-00000.json"
    )
    assert json.load(record["Body"])["status"] == "finished"


def test_a_url_that_cannot_be_used_is_refused_before_step_0(server, tmp_path):
    for url, reason in (
        (f"s3://no-such-bucket/a{server.options}", "cannot reach"),
        (f"s3://key:secret@{server.bucket}/a{server.options}", "no password"),
        ("nosuch://bucket/a", "cannot open"),
        (f"file://{tmp_path}/a", "give its path"),
    ):
        with pytest.raises(ConfigError, match=reason):
            attach(*job(), url)
    with pytest.raises(InputError, match="has no run"):
        distprobe.open_run(server.url)
    assert {path.name for path in tmp_path.iterdir()} <= {"node-0"}


def test_a_copied_run_cannot_send_its_reader_to_a_server(server, tmp_path):
    model, optimizer = job()
    with attach(model, optimizer, tmp_path / "run", "grads"):
        train(model, optimizer, steps=1)
    (tmp_path / "run/.url").write_text(server.url)
    assert steps(tmp_path / "run") == [(0, 0)]
