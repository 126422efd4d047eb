#!/usr/bin/env bash
# Makes .venv and installs mmtiny into it. `./install.sh dev` installs it editable, with the test tools;
# any other argument names extras, as in `./install.sh export,dicom`.
set -euo pipefail
cd "$(dirname "$0")"
# ONNX Runtime has no build for a later Python than the one that .python-version names.
"${PYTHON:-$(command -v "python$(cat .python-version)" || echo python3)}" -m venv .venv
pip=(.venv/bin/python -m pip)
if [ "${1:-}" = dev ]; then "${pip[@]}" install --editable '.[dev]'; else "${pip[@]}" install ".${1:+[$1]}"; fi
# mmengine requires the OpenCV build with windows, which a server without libGL cannot load.
if ! .venv/bin/python -c 'import cv2' 2> /dev/null; then
    "${pip[@]}" uninstall --yes opencv-python
    "${pip[@]}" install --force-reinstall --no-deps opencv-python-headless
fi
