import numpy as np
import pytest

from helpers import build_instances
from mmtiny.visualization.drawing import draw_instances


@pytest.mark.parametrize(
    "names", [("汽车", "行人"), ("машина", "пешеход"), ("سيارة", "شاحنة"), ("कार", "बसे")]
)
def test_non_latin_class_names_render_distinctly(names):
    first_image, second_image = (
        draw_instances(np.zeros((80, 200, 1), np.uint8), build_instances([(10, 20, 40, 60)]), [name])
        for name in names
    )
    assert first_image.tobytes() != second_image.tobytes()


def test_box_is_drawn_at_its_coordinates():
    pixels = np.asarray(
        draw_instances(np.zeros((80, 100, 1), np.uint8), build_instances([[20, 30, 60, 70]]), ["car"])
    )
    assert pixels[50, :, 1].nonzero()[0].tolist() == [20, 60]
