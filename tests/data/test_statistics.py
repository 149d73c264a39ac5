import numpy as np
import pytest
from data.samples import noise

from drod.data import channel_statistics


def test_only_the_chosen_images_count_and_a_flat_channel_is_safe_to_divide_by():
    images = np.zeros((3, 4, 4, 3), np.uint8)
    images[:] = np.array([[0, 51, 51], [9, 9, 9], [255, 153, 51]])[:, None, None]
    mean, deviation = channel_statistics(images, np.array([2, 0]))
    assert mean == pytest.approx([0.5, 0.4, 0.2])
    assert deviation == pytest.approx([0.5, 0.2, 1.0])


def test_chunks_add_up_to_numpys_figures():
    images = noise(20, size=256)
    mean, deviation = channel_statistics(images, np.arange(20))
    assert mean == pytest.approx(images.mean(axis=(0, 1, 2)) / 255)
    assert deviation == pytest.approx(images.std(axis=(0, 1, 2)) / 255)
