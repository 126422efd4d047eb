import json
import os
import shutil
import subprocess
import sys

from helpers import REPOSITORY_ROOT, write_file

IGNORE_BUILD_ARTIFACTS = shutil.ignore_patterns(
    ".venv*", ".git", ".*_cache", "*.egg-info", "build", "data", "work_dirs"
)
INSPECTION_SCRIPT = """
import json, mmtiny
weights = list(mmtiny.list_models()["weights"])
print(json.dumps({"file": mmtiny.__file__, "params": mmtiny.info("child.py")["params"], "weights": weights}))
"""


def copy_source_tree(destination):
    destination.mkdir()
    for path in REPOSITORY_ROOT.iterdir():
        if not IGNORE_BUILD_ARTIFACTS(REPOSITORY_ROOT, [path.name]):
            copy = shutil.copytree if path.is_dir() else shutil.copy
            copy(path, destination / path.name)
    shutil.rmtree(destination / "projects/mmtiny/.mim/configs", ignore_errors=True)


def test_wheel_includes_configs_templates_and_weights(tmp_path):
    source = tmp_path / "source"
    site_packages = tmp_path / "site"
    copy_source_tree(source)
    # `build` creates the wheel from the sdist, so this covers both.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    shutil.unpack_archive(next((source / "dist").glob("*.whl")), site_packages, "zip")
    shutil.rmtree(source)
    assert (site_packages / "mmtiny/visualization/templates/study.html").is_file()

    write_file(
        tmp_path / "child.py", "_base_ = ['mmtiny::as_yolo/dsa.py']\nmodel = dict(backbone=dict(dilation=5))"
    )
    environment = os.environ | {"PYTHONPATH": str(site_packages)}
    output = subprocess.check_output([sys.executable, "-c", INSPECTION_SCRIPT], cwd=tmp_path, env=environment)
    assert json.loads(output) == {
        "file": str(site_packages / "mmtiny/__init__.py"),
        "params": 2_511_588 - 16,
        "weights": ["speck_hit_uav"],
    }
