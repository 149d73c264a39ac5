"""BatchNorm, the residual sum and the ReLU in as few passes over memory as they allow.

Arrays are [pixels, blocks, channels, LANES] and contiguous. The lanes past the last image hold zeros,
on the way in and on the way out, so they add nothing to any sum. An empty array stands for "none".
"""

import numpy as np

from drod.engine.lanes.vectors import LANES, compiled

# Sums run in float32, which is fast, for this many rows, and are then carried into float64.
_ROWS_PER_SUM = 32
_ZERO = np.float32(0)


@compiled()
def normalise(
    out: np.ndarray,
    y: np.ndarray,
    residual: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray,
    running: np.ndarray,
    momentum: float,
    eps: float,
    relu: bool,
    images: int,
) -> np.ndarray:
    """Returns the batch's mean and inverse deviation, [2, channels], and moves `running` towards them."""
    channels, count = y.shape[2], y.shape[0] * images
    sums = _sums(y, y, y[:0], np.zeros(channels, np.float32))
    moments, offset = np.empty((2, channels), np.float32), np.empty(channels, np.float32)
    gain = np.empty(channels, np.float32)
    for channel in range(channels):
        mean = sums[0, channel] / count
        variance = sums[1, channel] / count - mean * mean
        variance = 0.0 if variance < 0 else variance
        moments[0, channel], moments[1, channel] = mean, 1 / np.sqrt(variance + eps)
        gain[channel] = scale[channel] * moments[1, channel]
        offset[channel] = shift[channel] - mean * gain[channel]
        running[0, channel] += momentum * (mean - running[0, channel])
        running[1, channel] += momentum * (variance * count / (count - 1) - running[1, channel])
    finish(out, y, residual, gain, offset, relu, images)
    return moments


@compiled()
def finish(
    out: np.ndarray,
    y: np.ndarray,
    residual: np.ndarray,
    gain: np.ndarray,
    offset: np.ndarray,
    relu: bool,
    images: int,
) -> None:
    """out = relu(gain·y + offset + residual)."""
    gains, offsets, zeros = _by_lane(gain), _by_lane(offset), np.zeros(len(gain) * LANES, np.float32)
    outs, ys, residuals = _rows(out), _rows(y), _rows(residual)
    floor = _ZERO if relu else np.float32(-np.inf)
    for row in range(len(ys)):
        target, source, added = outs[row], ys[row], residuals[row] if len(residuals) else zeros
        for index in range(len(gains)):
            value = gains[index] * source[index] + offsets[index] + added[index]
            target[index] = floor if value < floor else value  # this way round, NaN gets through
    _clear_spare_lanes(out, images)


@compiled()
def gradients(
    to_y: np.ndarray,
    to_residual: np.ndarray,
    gradient: np.ndarray,
    y: np.ndarray,
    gate: np.ndarray,
    scale: np.ndarray,
    moments: np.ndarray,
    images: int,
) -> np.ndarray:
    """`gate` is the ReLU's output. Returns the gradients of the scale and the shift, [2, channels]."""
    channels, count = y.shape[2], y.shape[0] * images
    sums = _sums(gradient, y, gate, moments[0])
    found, terms = np.empty((2, channels), np.float32), np.empty((3, channels), np.float32)
    for channel in range(channels):
        inverse = moments[1, channel]
        found[0, channel], found[1, channel] = sums[1, channel] * inverse, sums[0, channel]
        terms[0, channel] = gain = scale[channel] * inverse
        terms[1, channel] = -gain * inverse * inverse * sums[1, channel] / count
        terms[2, channel] = -gain * sums[0, channel] / count

    gains, slopes, offsets, means = (
        _by_lane(terms[0]),
        _by_lane(terms[1]),
        _by_lane(terms[2]),
        _by_lane(moments[0]),
    )
    ones, discarded = np.ones_like(gains), np.empty_like(gains)
    to_ys, to_residuals, incoming, ys, gates = (
        _rows(to_y),
        _rows(to_residual),
        _rows(gradient),
        _rows(y),
        _rows(gate),
    )
    for row in range(len(ys)):
        passed = to_residuals[row] if len(to_residuals) else discarded
        source, is_open = incoming[row], gates[row] if len(gates) else ones
        for index in range(len(gains)):
            passed[index] = source[index] * np.float32(is_open[index] > _ZERO)
        target, value = to_ys[row], ys[row]
        for index in range(len(gains)):
            target[index] = (
                gains[index] * passed[index] + slopes[index] * (value[index] - means[index]) + offsets[index]
            )
    _clear_spare_lanes(to_y, images)
    return found


@compiled()
def _sums(first: np.ndarray, second: np.ndarray, gate: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """For each channel, Σ first and Σ first·(second − centre), over the places where `gate` is positive."""
    centres = _by_lane(centre)
    firsts, seconds, gates, ones = _rows(first), _rows(second), _rows(gate), np.ones_like(centres)
    plain, crossed = np.zeros_like(centres), np.zeros_like(centres)
    totals = np.zeros((2, len(centres)), np.float64)
    for row in range(len(firsts)):
        a, b, is_open = firsts[row], seconds[row], gates[row] if len(gates) else ones
        for index in range(len(centres)):
            value = a[index] * np.float32(is_open[index] > _ZERO)
            plain[index] += value
            crossed[index] += value * (b[index] - centres[index])
        if (row + 1) % _ROWS_PER_SUM == 0 or row + 1 == len(firsts):
            for index in range(len(centres)):
                totals[0, index] += plain[index]
                totals[1, index] += crossed[index]
                plain[index] = crossed[index] = 0
    sums = np.zeros((2, len(centre)), np.float64)
    for index in range(len(centres)):
        sums[0, index // LANES] += totals[0, index]
        sums[1, index // LANES] += totals[1, index]
    return sums


@compiled()
def _rows(array: np.ndarray) -> np.ndarray:
    pixels, blocks, channels, _ = array.shape
    return array.reshape(pixels * blocks, channels * LANES)


@compiled()
def _by_lane(values: np.ndarray) -> np.ndarray:
    repeated = np.empty(len(values) * LANES, np.float32)
    for index in range(len(repeated)):
        repeated[index] = values[index // LANES]
    return repeated


@compiled()
def _clear_spare_lanes(array: np.ndarray, images: int) -> None:
    used = images % LANES
    if used > 0:
        for pixel in range(array.shape[0]):
            for channel in range(array.shape[2]):
                for lane in range(used, LANES):
                    array[pixel, -1, channel, lane] = 0
