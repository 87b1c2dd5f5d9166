import cv2
import numpy as np
import pytest

from distributed_rl.envs.screen import Scaler


@pytest.mark.parametrize("colour", [(), (3,)])
@pytest.mark.parametrize("height", [210, 214, 230, 250])
def test_a_changing_screen_is_scaled_bit_for_bit_as_opencv_scales_it(height, colour):
    rng = np.random.default_rng(height)
    for side in 36, 80, 84, 105, 160, 161, 256, *rng.integers(36, 160, 4).tolist():
        screens = rng.integers(256, size=(2, height, 160, *colour), dtype=np.uint8)
        scale, earlier = Scaler(screens.shape[1:], side), []
        for _ in range(6):
            expected = cv2.resize(screens.max(0), (side, side), interpolation=cv2.INTER_AREA)
            earlier.append((scale(*screens), np.moveaxis(np.atleast_3d(expected), -1, 0)))
            for _ in range(rng.integers(8)):
                screens[tuple(rng.integers(screens.shape))] = rng.integers(256)
            top, left = rng.integers(screens.shape[1:3])
            screens[:, top : top + 9, left : left + 20] = rng.integers(256)
        assert all(np.array_equal(*pair) for pair in earlier)
