"""The GeoJSON writer for detections in georeferenced images."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from mmtiny.data.formats.base_writer import SCORE_DECIMALS, iterate_instances
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.files import write_json

if TYPE_CHECKING:
    from mmtiny.io.georeference import Georeference


def build_features(
    image: ImageRecord, quads: NDArray, georeference: Georeference, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """One feature for each detection of `image`, whose (N, 4, 2) pixel corners are `quads`."""
    features = []
    geometries = georeference.build_geojson_geometries(quads)
    for geometry, (_, label, _, score, _) in zip(geometries, iterate_instances(image), strict=True):
        properties = {
            "class": classes[label],
            "score": round(score or 0, SCORE_DECIMALS),
            "file": image.file_name,
        }
        if image.frame is not None:
            properties["frame"] = image.frame
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return features


def write_geojson(path: Path, features: list[dict[str, Any]]) -> None:
    write_json(path, {"type": "FeatureCollection", "features": features})
