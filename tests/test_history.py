"""The history of run files, in a folder and on a real S3 server."""

import json
import socket
import subprocess
import time

import fsspec
import pytest

from shardparity.reporting import history


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(history, "FIRST_PAUSE_SECONDS", 0.01)


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


@pytest.fixture
def s3(program, tmp_path, monkeypatch):
    """The server's process. It has an empty bucket, `runs`."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    keys = {"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
    (tmp_path / "keys.json").write_text(json.dumps({"identities": [keys]}))
    words = [
        "server",
        "-s3",
        f"-s3.config={tmp_path}/keys.json",
        f"-dir={tmp_path}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
    ]
    words += [
        "-master.volumeSizeLimitMB=8",
        "-master.electionTimeout=1s",
        "-master.telemetry=false",
        "-volume.minFreeSpace=0",
        "-s3.port.iceberg=0",
    ]
    words += [f"-{name}={port}" for name, port in ports.items()]
    options = {"key": "key", "secret": "secret", "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}"}
    options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "region_name": "us-east-1"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with subprocess.Popen([program("weed"), *words], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 90
            while subprocess.call(
                ["bash", "-c", f": </dev/tcp/127.0.0.1/{ports['s3.port']}"], stderr=subprocess.DEVNULL
            ):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.3)
            fsspec.filesystem("s3").mkdir("runs")
            yield server
        finally:
            server.kill()


def keeps_the_last_and_nothing_of_anothers(shardparity, made_up_run, url):
    def store(day, results, **environment):
        return shardparity("nightly", "--history", url, "--keep", 2, "--from", made_up_run(day, results, **environment))

    assert store(1, {"M": {}}, hardware="other").status == store(1, {"M": {}}).status == 0
    files, root = fsspec.url_to_fs(url, use_listings_cache=False)
    (first,) = files.glob(f"{root}/cpu-*/*.json")
    strangers = [
        f"{first.rpartition('/')[0]}/{name}" for name in ("notes.json", "run-20200101T000000Z-0123456789ab.json")
    ]
    for path in strangers:
        files.pipe_file(path, b"{}")

    second = store(2, {"M": {"outcome": "error"}})
    assert (second.status, "new failure: M" in second.out, "passed over:" in second.out) == (1, True, True)
    assert "fixed: M" in store(3, {"M": {}}).out
    left = files.glob(f"{root}/*/*.json")
    assert first not in left
    assert set(strangers) < set(left)
    assert len(left) == 2 + 2 + 1


def test_a_folder_is_a_history(shardparity, made_up_run, folder):
    keeps_the_last_and_nothing_of_anothers(shardparity, made_up_run, str(folder / "history"))


def test_a_bucket_is_a_history_and_its_loss_loses_nothing(shardparity, made_up_run, folder, s3):
    keeps_the_last_and_nothing_of_anothers(shardparity, made_up_run, "s3://runs/nightly")
    s3.kill()
    s3.wait()
    run = made_up_run(4, {"M": {}})
    before = run.read_bytes()
    finished = shardparity("nightly", "--history", "s3://runs/nightly", "--from", run, "--report", "tonight.md")
    assert (finished.status, run.read_bytes()) == (1, before)
    assert f"the run is in {run}" in finished.err
    assert "1 pass" in (folder / "tonight.md").read_text()


def test_an_upload_that_arrives_damaged_is_sent_again(shardparity, made_up_run, monkeypatch):
    memory, sent = type(fsspec.filesystem("memory")), []
    write = memory.pipe_file

    def unreliable(self, path, data):
        sent.append(path)
        write(self, path, data if len(sent) > 2 else data[:10])

    monkeypatch.setattr(memory, "pipe_file", unreliable)
    run = made_up_run(1, {"M": {}})
    assert shardparity("nightly", "--history", "memory://history", "--from", run).status == 0
    assert (len(sent), memory().cat_file(sent[0])) == (3, run.read_bytes())


def test_a_run_that_is_stored_twice_is_still_compared_with_the_one_before(shardparity, made_up_run):
    runs = made_up_run(1, {"M": {}, "N": {}}), made_up_run(2, {"M": {}})
    finished = [shardparity("nightly", "--history", "history", "--from", run) for run in (*runs, runs[1])]
    assert [each.status for each in finished] == [0, 1, 1]


def test_a_login_in_a_url_is_not_shown(shardparity, made_up_run):
    finished = shardparity(
        "nightly", "--history", "nosuch://me:a/hunter2@store/runs?sig=hunter2", "--from", made_up_run(1, {"M": {}})
    )
    assert finished.status == 2
    assert "hunter2" not in finished.err


def test_a_slow_rise_is_caught_across_nights(shardparity, made_up_run):
    runs = [made_up_run(day, {"M": {"main_error": 2.5**day, "main_noise": 2.5**day}}) for day in (1, 2, 3)]
    finished = [shardparity("nightly", "--history", "history", "--from", run) for run in runs]
    assert [each.status for each in finished] == [0, 0, 1]
    assert "since 2026-03-01" in finished[2].out


def test_a_given_run_takes_a_label_and_is_not_pruned_for_its_age(shardparity, made_up_run, folder):
    for day, label in ((3, "a"), (2, "b"), (1, "a")):
        shardparity(
            "nightly", "--history", "history", "--keep", 1, "--hardware", label, "--from", made_up_run(day, {"M": {}})
        )
    assert sorted(path.parent.name[0] for path in folder.glob("history/*/*")) == ["a", "a", "b"]


def test_a_night_that_cannot_be_compared_or_reported_fails_and_is_stored(shardparity, made_up_run, folder):
    words = ["nightly", "--history", "history", "--from"]
    shardparity(*words, made_up_run(1, {"M": {}}))
    next(folder.glob("history/*/*")).write_text("{")
    assert "was not compared" in shardparity(*words, made_up_run(2, {"M": {}})).err
    run = made_up_run(3, {"M": {}})
    assert shardparity(*words, run, "--report", f"{run}/page.html").status == 1
    assert len(list(folder.glob("history/*/*"))) == 3

    assert "--dtype would have no effect" in shardparity(*words, run, "--dtype", "bf16").err
    run.write_text(run.read_text().replace('"complete": true', '"complete": false'))
    assert "was cut short" in shardparity(*words, run).err
