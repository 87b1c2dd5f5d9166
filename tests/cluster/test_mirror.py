"""The mirror, against a real S3 server on loopback, read back with another client."""

import itertools
import json
import os
import shutil
import threading
import uuid

import pytest

from distributed_rl.errors import InputError, RunError
from distributed_rl.runs import mirror
from distributed_rl.runs.folder import RunFolder

SECRET = "a-dummy-secret-key"


@pytest.fixture(params=["s3", "folder"])
def url(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "mirror")
    return f"s3://{request.getfixturevalue('bucket').name}/a"


def make_run(path, *steps):
    """The mirror does not look inside files, so these need only differ."""
    contents = {"config.yaml": "seed: 7\nrun_dir: /old\n", "metrics.jsonl": f"{steps}\n"}
    for step in steps:
        for file in "checkpoint.json", "network.safetensors":
            contents[f"checkpoints/step-{step}/{file}"] = uuid.uuid4().hex
    for name, text in contents.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return RunFolder(path)


def upload(folder, url):
    mirror.restore(folder, url)
    mirror.Mirror(folder, url).close()


def fetch(path, url):
    with RunFolder(path).lock():
        mirror.restore(RunFolder(path), url)
    return contents(path)


def contents(path):
    found = (file for file in path.rglob("[!.]*") if file.is_file())
    return {str(file.relative_to(path)): file.read_bytes() for file in found}


def test_a_new_machine_gets_the_same_folder_and_settings(tmp_path, url):
    assert mirror.stored_settings(url) == {}
    upload(make_run(tmp_path / "old", 9, 10), url)
    assert fetch(tmp_path / "new", url) == contents(tmp_path / "old")
    assert mirror.stored_settings(url) == {"seed": 7}


def test_the_bucket_follows_the_folder_and_gets_no_scratch_files(tmp_path, bucket):
    folder, url = make_run(tmp_path / "a", 1, 2), f"s3://{bucket.name}/a"
    upload(folder, url)
    shutil.rmtree(folder.path / "checkpoints/step-1")
    make_run(folder.path, 2, 3)
    (folder.path / "checkpoints/step-2/network.safetensors").unlink()
    expected = contents(folder.path)
    for name in "wandb/debug.log", "checkpoints/.step-4.partial/network.safetensors":
        (folder.path / name).parent.mkdir()
        (folder.path / name).write_text("local")
    upload(folder, url)
    stored = {item.key[2:]: item.get()["Body"].read() for item in bucket.objects.all()}
    del stored["mirror.json"]
    assert stored == expected


def test_a_folder_that_is_behind_catches_up_and_one_that_is_ahead_is_left_alone(tmp_path, url):
    upload(make_run(tmp_path / "first", 9), url)
    fetch(tmp_path / "second", url)
    upload(make_run(tmp_path / "second", 10), url)
    assert fetch(tmp_path / "first", url) == contents(tmp_path / "second")
    ahead = contents(make_run(tmp_path / "first", 11).path)
    assert fetch(tmp_path / "first", url) == ahead


@pytest.mark.parametrize("step", [2, 3], ids=["rewritten", "new"])
def test_a_checkpoint_whose_upload_was_cut_short_does_not_count(tmp_path, url, monkeypatch, step):
    folder = make_run(tmp_path / "a", 1, 2)
    upload(folder, url)
    make_run(folder.path, step)
    write, written = mirror._Store.write, []

    def fail_halfway(store, name, data):
        if name.startswith("checkpoints") and written.append(name) is None and written[1:]:
            raise ConnectionError("the network is down")
        write(store, name, data)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="network is down"):
        patch.setattr(mirror._Store, "write", fail_halfway)
        upload(folder, url)
    fetched = {name.split("/")[1] for name in fetch(tmp_path / "b", url) if "/" in name}
    assert fetched == {f"step-{whole}" for whole in range(1, step)}
    upload(folder, url)
    assert fetch(tmp_path / "c", url) == contents(folder.path)


def test_a_slow_link_still_gets_the_checkpoint_that_was_newest(tmp_path, monkeypatch, caplog):
    folder, url = make_run(tmp_path / "a", 1, 2), str(tmp_path / "mirror")
    expected, write, steps = contents(folder.path), mirror._Store.write, itertools.count(3)

    def write_slowly(store, name, data):
        write(store, name, data)
        if b"folders" not in data:  # each file takes as long as all checkpoints last
            shutil.rmtree(folder.path / "checkpoints")
            make_run(folder.path, next(steps))

    mirror.restore(folder, url)
    monkeypatch.setattr(mirror._Store, "write", write_slowly)
    mirror.Mirror(folder, url)._next.result()
    fetched = {name: data for name, data in fetch(tmp_path / "b", url).items() if "/" in name}
    assert fetched == {name: data for name, data in expected.items() if "step-2" in name}
    assert "the link is too slow" in caplog.text


def test_push_returns_while_the_store_hangs(tmp_path, monkeypatch):
    folder, url = make_run(tmp_path / "a", 1), str(tmp_path / "mirror")
    write, answering = mirror._Store.write, threading.Event()
    monkeypatch.setattr(mirror._Store, "write", lambda *a: answering.wait() and write(*a))
    copy = mirror.Mirror(folder, url)
    for step in 2, 3, 4:
        make_run(folder.path, step)
        copy.push()
    answering.set()
    copy.close()
    assert fetch(tmp_path / "b", url) == contents(folder.path)


def test_another_runs_mirror_is_never_overwritten(tmp_path, url):
    upload(make_run(tmp_path / "a", 1), url)
    other = make_run(tmp_path / "other", 5)
    with pytest.raises(InputError, match="holds another run"):
        mirror.restore(other, url)
    with pytest.raises(RunError, match="holds another run"):
        mirror.Mirror(other, url).close()
    assert fetch(tmp_path / "b", url) == contents(tmp_path / "a")


def test_an_old_head_that_comes_back_does_not_overwrite_its_successor(tmp_path, url):
    old = mirror.Mirror(make_run(tmp_path / "old", 1), url)
    old.close()
    fetch(tmp_path / "new", url)
    upload(make_run(tmp_path / "new", 2), url)
    make_run(tmp_path / "old", 3)
    with pytest.raises(RunError, match="another process has resumed"):
        old.close()
    assert fetch(tmp_path / "b", url) == contents(tmp_path / "new")


def test_unusable_urls_are_refused_without_making_a_bucket_or_showing_a_secret(
    tmp_path, s3, bucket
):
    bucket.put_object(Key="photos/cat.jpg", Body=b"")
    index = {"run": "x", "folders": {"..": {"escaped": [0, 0]}}}
    bucket.put_object(Key="odd/mirror.json", Body=json.dumps(index))
    folder = make_run(tmp_path / "a", 1)
    for url, cause in {
        f"s3://{bucket.name}/photos": "not empty",
        f"s3://{bucket.name}/odd": "outside the run folder",
        "s3://misspelt/a": "bucket does not exist",
        "s4://bucket/a": "Protocol not known",
        f"s3://dummy:{SECRET}@{bucket.name}/a": "no password",
        f"s3://{bucket.name}/a?signature={SECRET}": "no password",
        str(folder.path / "copy"): "inside the run folder",
    }.items():
        with pytest.raises(InputError, match=cause) as caught:
            mirror.restore(folder, url)
        assert SECRET not in str(caught.value)
    assert "misspelt" not in [each.name for each in s3.buckets.all()]


def add_replay(folder, step, *pieces):
    shutil.rmtree(folder.path / "replay", ignore_errors=True)
    for name in f"step-{step}/replay.json", *(f"pieces/{n}-{n}.safetensors" for n in pieces):
        (file := folder.path / "replay" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
        os.utime(file, ns=(1, 1))  # as if it had stayed all along


def test_replay_is_mirrored_a_piece_at_a_time_and_stays_whole_meanwhile(tmp_path, url, monkeypatch):
    folder = make_run(tmp_path / "a", 1)
    add_replay(folder, 1, 0, 1)
    upload(folder, url)
    before = contents(folder.path)
    add_replay(make_run(folder.path, 2), 2, 1, 2)
    upload_files, sent = mirror.Mirror._upload_files, []

    def fail_at_the_checkpoint(self, name, ours, theirs, held):
        if name.startswith("checkpoints"):
            raise ConnectionError("the network is down")
        sent.extend(file for file in ours if name == "replay/pieces" and file not in theirs)
        return upload_files(self, name, ours, theirs, held)

    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(mirror.Mirror, "_upload_files", fail_at_the_checkpoint)
        upload(folder, url)
    assert sent == ["2-2.safetensors"]
    assert before.keys() <= fetch(tmp_path / "b", url).keys()
    upload(folder, url)
    assert fetch(tmp_path / "c", url) == contents(folder.path)
    assert sorted(mirror._Store(url)._names("replay/pieces")) == [
        "1-1.safetensors",
        "2-2.safetensors",
    ]
