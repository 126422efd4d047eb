"""The output formats of `predict` that cover a whole job. The CLI reads them, so this module imports nothing.

The other output formats are the annotation formats with one file per image.
"""

DOTA_SUBMISSION = "dota_submission"
JOB_LEVEL_FORMATS = ("coco", "geojson", "csv", DOTA_SUBMISSION)
