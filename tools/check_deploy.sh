#!/usr/bin/env bash
# Installs the deployment dependencies only, runs `predict` and `test` with each export, and checks for aarch64 wheels.
# Run it after `./install.sh dev`.
set -euo pipefail
repository_root=$(cd "$(dirname "$0")/.." && pwd)
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
python - <<'PYTHON'
from pathlib import Path

import mmtiny
from mmtiny.data.synthetic import write_scenes
from mmtiny.io.image_reader import read_pixels
from mmtiny.io.codecs.tiff import write_tiff

write_scenes(Path("data"), {"val": 2})
annotation_file = Path("data/annotations/val.json")
for shape, name in {"disc": "Person", "square": "Car", "cross": "Bicycle"}.items():
    annotation_file.write_text(annotation_file.read_text().replace(shape, name))
write_tiff(Path("data/val/scene.tif"), read_pixels(Path("data/val/val_0000.jpg")))
for export_format in ("onnx", "openvino"):
    mmtiny.export("speck_hit_uav", export_format, export_format)
PYTHON
python -m venv deploy_env
deploy_env/bin/pip install --quiet --no-compile --only-binary :all: -r "$repository_root/requirements/deploy.txt"
python -m build --no-isolation --outdir dist "$repository_root" > /dev/null
deploy_env/bin/pip install --quiet --no-deps dist/*.whl
for export_format in onnx openvino; do
    deploy_env/bin/mmtiny predict "$export_format" data/val --out "predictions/$export_format" --formats csv yolo
    deploy_env/bin/mmtiny test "$export_format" --data data > /dev/null
done
# pip does not treat a newer manylinux tag as including the older ones.
deploy_env/bin/pip download --quiet --only-binary :all: --dest arm -r "$repository_root/requirements/deploy.txt" \
    --platform manylinux2014_aarch64 $(printf -- '--platform manylinux_2_%s_aarch64 ' {17..35})
echo "The deployment environment uses $(du -sm deploy_env | cut -f1) MB."
