"""The lesion report of a DICOM file, as JSON data and as a contact sheet. Neither contains header text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from mmtiny.data.formats.base_writer import DECIMALS
from mmtiny.io.frames import FrameReader
from mmtiny.ops.boxes import xyxy_to_xywh
from mmtiny.structures.instances import Instances
from mmtiny.tracking.lesion_linker import LesionTrack
from mmtiny.visualization.contact_sheet import CELL_SIZE, render_contact_sheet
from mmtiny.visualization.drawing import draw_source

if TYPE_CHECKING:
    from mmtiny.io.codecs.dicom import MultiFrameDicom

FINDINGS_FORMAT_NAME = "mmtiny-findings"
FINDINGS_VERSION = 1
# Appended to a size in millimeters, by the plane of the pixel spacing.
SIZE_QUALIFIERS = {"detector": " at the detector", "unknown": ", maybe magnified"}
DISCLAIMER = "Research software, not a medical device."
MAX_DRAWN_TRACKS = 12
OVERVIEW_FRAME_COUNT = 6


def build_dicom_report(
    reader: FrameReader,
    dicom: MultiFrameDicom,
    output_name: str,
    tracks: Sequence[LesionTrack],
    missing_frames: Sequence[int],
    classes: Sequence[str],
) -> dict[str, Any]:
    """Return one entry of `runs` in findings.json."""
    spacing, plane = dicom.spacing or (None, None)

    def build_finding(number: int, track: LesionTrack) -> dict[str, Any]:
        box = xyxy_to_xywh(track.boxes[track.best_index][None])[0]
        return {
            "id": number,
            "class": classes[track.label],
            "score": track.scores[track.best_index],
            "best_frame": track.frames[track.best_index],
            "frames": track.frames,
            "bbox": box.round(DECIMALS).tolist(),
            "size_mm": spacing and (box[2:] * spacing).round(2).tolist(),
        }

    return {
        "file": output_name,
        "frames": dicom.frame_count,
        "missing_frames": list(missing_frames),
        "burned_in_text": reader.has_burned_in_text,
        "spacing_mm": spacing,
        "spacing_at": plane,
        "findings": [build_finding(number, track) for number, track in enumerate(tracks, 1)],
    }


def render_dicom_report(
    reader: FrameReader, report: dict[str, Any], tracks: Sequence[LesionTrack], classes: Sequence[str]
) -> Image.Image:
    """Draw the first tracks, each on its highest-scoring frame; with no tracks, draw evenly spaced frames."""
    findings = report["findings"][:MAX_DRAWN_TRACKS]
    best_frames = {finding["best_frame"] for finding in findings}
    frames = sorted(best_frames or _select_overview_frames(reader.frame_count, report["missing_frames"]))
    sources = dict(zip(frames, reader.iter_sources(frames), strict=True))
    cells = []
    for track, finding in zip(tracks, findings, strict=False):
        detection = Instances.from_detections(
            track.boxes[track.best_index][None], np.array([track.label]), np.array([finding["score"]])
        )
        image = draw_source(sources[finding["best_frame"]], detection, classes, CELL_SIZE)
        cells.append((image, [_format_caption(finding, report)]))
    if not cells:
        cells = [
            (draw_source(source, Instances(), classes, CELL_SIZE), [f"frame {frame}"])
            for frame, source in sources.items()
        ]
    summary = f"- {len(tracks)} finding(s)"
    if len(tracks) > MAX_DRAWN_TRACKS:
        summary += f", the best {MAX_DRAWN_TRACKS} shown"
    if report["missing_frames"]:
        summary += f", {len(report['missing_frames'])} unreadable frame(s)"
    return render_contact_sheet([report["file"], summary], DISCLAIMER, cells)


def _select_overview_frames(frame_count: int, missing_frames: Sequence[int]) -> set[int]:
    decoded_frames = np.setdiff1d(np.arange(frame_count), missing_frames)
    indices = np.linspace(0, len(decoded_frames) - 1, OVERVIEW_FRAME_COUNT).round().astype(int)
    return set(decoded_frames[indices].tolist())


def _format_caption(finding: dict[str, Any], report: dict[str, Any]) -> str:
    caption = f"{finding['id']}: frame {finding['best_frame']}, seen in {len(finding['frames'])} of {report['frames']}"
    if finding["size_mm"]:
        caption += ", {:.1f} x {:.1f} mm".format(*finding["size_mm"])
    return caption + SIZE_QUALIFIERS.get(report["spacing_at"], "")
