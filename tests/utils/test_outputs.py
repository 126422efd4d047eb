import errno
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from mmtiny.errors import OutputError
from mmtiny.utils.files import write_json
from mmtiny.utils.manifest import MANIFEST_NAME, ManifestCache
from mmtiny.utils.outputs import (
    OutputJob,
    adopt_outputs,
    remove_output,
    stage_directory,
    wrap_write_errors,
    write_output,
)


def run_job(directory, names, job_key=1, command="predict", **options):
    paths = [directory / name for name in names]
    with OutputJob(command, directory, paths, parameters=job_key, **options) as job:
        for path in paths:
            write_output(path, f"job {job_key}")
    return job


def read_tree(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME)
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


@contextmanager
def limit_file_size(byte_count):
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@pytest.mark.parametrize("overwrite", [False, True])
def test_unrecorded_file_is_never_replaced(tmp_path, overwrite):
    (tmp_path / "b.txt").write_text("user")
    with pytest.raises(OutputError, match=r"b\.txt exists and is not a recorded output"):
        run_job(tmp_path, ["a.txt", "b.txt"], overwrite=overwrite)
    with pytest.raises(OutputError, match=r"b\.txt"):
        write_json(tmp_path / "b.txt", 1)
    with pytest.raises(OutputError, match=r"b\.txt"):
        remove_output(tmp_path / "b.txt")
    assert os.listdir(tmp_path) == ["b.txt"]  # noqa: PTH208
    assert read_tree(tmp_path) == {"b.txt": "user"}


def test_edit_is_detected_with_equal_size_and_timestamp(tmp_path):
    run_job(tmp_path, ["a.txt"])
    status = (tmp_path / "a.txt").stat()
    (tmp_path / "a.txt").write_text("job X")
    os.utime(tmp_path / "a.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(OutputError, match="was modified"):
        run_job(tmp_path, ["a.txt"], overwrite=True)


def test_other_inputs_need_overwrite(tmp_path):
    source, output_directory = tmp_path / "frame.png", tmp_path / "out"
    source.write_text("first")
    for _ in range(2):
        run_job(output_directory, ["a.txt"], inputs=[source])
    source.write_text("other content")
    for name in ("a.txt", "b.txt"):
        with pytest.raises(OutputError, match="`overwrite=True`"):
            run_job(output_directory, [name], inputs=[source])


def test_overwrite_removes_only_unmodified_files_of_same_command(tmp_path):
    run_job(tmp_path, ["a.txt", "yolo/a.txt", "voc/edited.xml", "voc/a.xml"])
    run_job(tmp_path, ["best.pth"], command="train")
    run_job(tmp_path / "nested", ["a.txt"])
    (tmp_path / "voc/edited.xml").write_text("user")
    (tmp_path / "notes.txt").write_text("user")
    run_job(tmp_path, ["b.txt"], job_key=2, overwrite=True)
    assert read_tree(tmp_path) == {
        "b.txt": "job 2",
        "best.pth": "job 1",
        "nested/a.txt": "job 1",
        "notes.txt": "user",
        "voc/edited.xml": "user",
    }
    assert not (tmp_path / "yolo").exists()
    with pytest.raises(OutputError, match="is an output of `train`"):
        run_job(tmp_path, ["best.pth"], overwrite=True)


def test_file_edited_during_job_is_kept(tmp_path):
    run_job(tmp_path, ["a.txt", "b.txt", "c.txt"])
    with OutputJob("predict", tmp_path, parameters=1) as job:
        (tmp_path / "a.txt").write_text("edited by user")
        with pytest.raises(OutputError, match="was modified"):
            write_output(tmp_path / "a.txt", "new")
        write_output(tmp_path / "b.txt", "new")
        job.remove_earlier_files()
    assert read_tree(tmp_path) == {"a.txt": "edited by user", "b.txt": "new"}


def test_overwrite_does_not_remove_an_input(tmp_path):
    run_job(tmp_path, ["pictures/a.jpg"])
    with pytest.raises(OutputError, match="both an input and an output"):
        run_job(tmp_path, ["b.txt"], inputs=[tmp_path / "pictures/a.jpg"], overwrite=True)


def test_file_jobs_share_a_directory(tmp_path):
    for name in ("val.json", "test.json"):
        with OutputJob.for_files("test", tmp_path / name, parameters=name, overwrite=True):
            write_output(tmp_path / name, name)
    assert read_tree(tmp_path) == {"val.json": "val.json", "test.json": "test.json"}


@pytest.mark.parametrize(
    ("link", "target"),
    [("a.txt", "a.txt"), ("a.txt", "missing"), ("yolo", "yolo"), (MANIFEST_NAME, "a.txt")],
)
def test_symbolic_link_is_not_followed(tmp_path, link, target):
    names = ["a.txt", "yolo/a.txt"]
    run_job(tmp_path / "other", names)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / link).symlink_to(tmp_path / "other" / target)
    with pytest.raises(OutputError, match="symbolic link"):
        run_job(tmp_path / "out", names, job_key=2, overwrite=True)
    assert read_tree(tmp_path / "other") == dict.fromkeys(names, "job 1")


def test_overwrite_does_not_follow_a_moved_subdirectory(tmp_path):
    run_job(tmp_path / "out", ["yolo/a.txt"])
    (tmp_path / "out/yolo").rename(tmp_path / "archive")
    (tmp_path / "out/yolo").symlink_to(tmp_path / "archive")
    run_job(tmp_path / "out", ["b.txt"], job_key=2, overwrite=True)
    assert read_tree(tmp_path / "archive") == {"a.txt": "job 1"}


def test_output_directory_may_be_a_link_or_a_copy(tmp_path):
    run_job(tmp_path / "out", ["yolo/a.txt"])
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile)
    (tmp_path / "link").symlink_to(tmp_path / "copy")
    run_job(tmp_path / "link", ["yolo/b.txt"], job_key=2, overwrite=True)
    assert read_tree(tmp_path / "copy") == {"yolo/b.txt": "job 2"}


def test_manifest_contains_no_file_names_or_input_paths(tmp_path):
    run_job(tmp_path, ["MRN1001.txt"], job_key="MRN1002", inputs=[Path("MRN1003/IM1")])
    manifest = (tmp_path / MANIFEST_NAME).read_text()
    assert "predict" in manifest
    assert "MRN" not in manifest
    assert tmp_path.name not in manifest


def test_truncated_manifest_line_loses_no_other_entry(tmp_path):
    run_job(tmp_path, ["a.txt"])
    with (tmp_path / MANIFEST_NAME).open("ab") as file:
        file.write(b'\n{"subdirectory":"\xff')
    run_job(tmp_path, ["b.txt"])
    run_job(tmp_path, [], overwrite=True)
    assert not any(tmp_path.iterdir())


def test_writes_from_threads_belong_to_the_job(tmp_path):
    names = [f"{index}.txt" for index in range(40)] + ["x" * 251 + ".txt", os.fsdecode(b"\xff.txt")]
    with OutputJob("predict", tmp_path, is_prediction=True), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: write_output(tmp_path / "yolo" / name, "row"), names))
    run_job(tmp_path, ["yolo/converted.txt"], command="data convert")
    (tmp_path / "yolo/0.txt").write_text("edited")
    candidates = [*names, "converted.txt", "user.txt"]
    assert ManifestCache().find_predictions(tmp_path / "yolo", candidates) == set(names)


def test_adoption_skips_edited_outputs(tmp_path):
    write_output(tmp_path / "edited.txt", "new")
    for name in ("edited.txt", "released.txt"):
        (tmp_path / name).write_text("old")
    adopt_outputs(tmp_path / name for name in ("edited.txt", "released.txt", "missing.txt"))
    run_job(tmp_path, ["released.txt"])
    with pytest.raises(OutputError, match="was modified"):
        run_job(tmp_path, ["edited.txt"])


def test_failed_write_names_the_file_and_keeps_its_content(tmp_path):
    write_json(tmp_path / "scores.json", 1)
    with pytest.raises(OutputError, match=r"write \S+/scores\.json: File too large"), limit_file_size(1000):
        write_json(tmp_path / "scores.json", "x" * 2000)
    assert read_tree(tmp_path) == {"scores.json": "1"}
    write_json(tmp_path / "scores.json", 2)


def test_write_error_is_found_behind_a_runtime_error():
    error = RuntimeError("unexpected pos")
    error.__context__ = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(OutputError, match=r"last\.pth: No space"), wrap_write_errors(Path("last.pth")):
        raise error


def test_staged_directory_replaces_earlier_job_only_on_success(tmp_path):
    def convert(name, content):
        job = OutputJob("data convert", tmp_path / "out", parameters=name, overwrite=True)
        job.validate_no_other_files()
        with stage_directory(job) as root:
            write_output(root / "labels" / name, content)

    convert("a.txt", "first")
    with pytest.raises(OutputError, match=r"out/labels/b\.txt"), limit_file_size(1000):
        convert("b.txt", "x" * 2000)
    assert read_tree(tmp_path / "out") == {"labels/a.txt": "first"}
    convert("b.txt", "second")
    assert read_tree(tmp_path / "out") == {"labels/b.txt": "second"}
    (tmp_path / "out/labels/user.txt").write_text("user")
    with pytest.raises(OutputError, match=r"user\.txt"):
        convert("b.txt", "third")
