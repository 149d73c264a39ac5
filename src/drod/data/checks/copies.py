"""Finds copies and near-copies: a perceptual hash proposes pairs, and their thumbnails' edges decide.

Sorting by the hash puts alike images side by side, so each image is compared with a fixed number of others.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drod.data.checks.parts import Templates
from drod.data.checks.turns import posed, poses_of
from drod.data.dataset import SIGNATURE, THUMBNAIL_SIDE, Integers, Keys, Mask, Signatures
from drod.data.names import folded, text_keys

Thumbnails = NDArray[np.uint8]
"""[N, 16, 16, 3]"""
Reader = Callable[[Integers], Thumbnails]
"""Gives the thumbnails of some rows."""
Floats = NDArray[np.float32]

SEARCH_VERSION = 2
"""Raise this whenever `find_copies` would answer otherwise, since its answers are cached."""

_CHUNK = 1024
_HASH_SIDE = 9
_ROTATIONS = range(0, 64, 8)
# The correlation that two thumbnails' edges need: in a busy photo, and for an outline on a plain background.
# docs/data.md has what they flag.
_LOOSEST, _TIGHTEST = 0.9, 0.993
_BETWEEN_PARTS = 0.999
_DIFFERING_BITS = (30, 12)
_PLAIN_BACKGROUND = (0.04, 0.15)
# Signatures correlate by about 1 − 0.5 √(1 − r) where edges correlate by r. A larger factor lets more pass.
_SLACK_BEFORE_THUMBNAILS, _SLACK_ALONE = 0.9, 0.4
# Images of different classes correlate by 0.01 in photos, 0.1 in Fashion-MNIST, and 0.3 in solar cells.
_ALIGNED = 0.2
_MOST_TINT = 6
_MOST_GREY_IN_ONE_PICTURE, _MOST_COLOUR_IN_ONE_PICTURE = 8, 40


class Copies(NamedTuple):
    clusters: Integers
    """[N]: a number that an image shares with its copies and near-copies, such as the frames of a burst."""
    pictures: Integers
    """[N]: the same, for exact, re-encoded and resized copies only."""
    signatures: Signatures


def find_copies(
    keys: Keys, thumbnails: Reader, labels: Integers, classes: Sequence[str], comparable: Mask, reader: int
) -> Copies:
    """Among N images. Those that are not `comparable` match only their exact copies.

    Version 1 of the `reader` knew neither turned copies nor aligned parts.
    """
    # Working in the order of the keys makes the result independent of the order of the files.
    _, rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    signatures = _signatures(keys, thumbnails, labels, classes, comparable, rows)
    distinct = signatures[rows]

    def read(images: Integers) -> Thumbnails:
        return thumbnails(rows[images])

    pairs = _confirmed(_alike_pairs(distinct, _SLACK_BEFORE_THUMBNAILS), distinct, read)
    if reader > 1 and comparable.any():
        templates = Templates(
            lambda images: _levels(read(images)),
            components(len(rows), pairs.first, pairs.second),
            labels[rows],
            are_all_aligned=_correlation_across_labels(distinct["edges"], labels[rows]) > _ALIGNED,
        )
        turned = _confirmed(_alike_pairs(distinct, _SLACK_BEFORE_THUMBNAILS, "turned_"), distinct, read, True)
        found = [_of_one_part(own, templates, read, labels[rows]) for own in (pairs, turned)]
        pairs = _Pairs(*map(np.concatenate, zip(*found, strict=True)))
        # A signature is too coarse to show a defect, so later images must match these in nearly every bit.
        signatures["needed"][templates.are_aligned[inverse]] = _BETWEEN_PARTS
    clusters = components(len(rows), pairs.first, pairs.second)
    pictures = components(len(rows), pairs.first[pairs.is_same], pairs.second[pairs.is_same])
    return Copies(clusters[inverse], pictures[inverse], signatures)


def is_among(signatures: Signatures, others: Signatures) -> Mask:
    """Which of `signatures` [N] are copies or near-copies of one of `others`, turned or not."""
    both = np.concatenate([signatures, others])
    ours, theirs = np.split(components(len(both), *_pairs_by_signatures(both)), [len(signatures)])
    return np.isin(signatures["key"], others["key"]) | np.isin(ours, theirs)


def has_near_copy(signatures: Signatures) -> Mask:
    """Which of `signatures` [N] are near-copies of another of them. Exact copies do not count."""
    _, rows, inverse = np.unique(signatures["key"], return_index=True, return_inverse=True)
    return np.isin(inverse, _pairs_by_signatures(signatures[rows]))


def _pairs_by_signatures(signatures: Signatures) -> Integers:
    """[2, pairs], turned or not, where there are no thumbnails to confirm them."""
    return np.concatenate([_alike_pairs(signatures, _SLACK_ALONE, view) for view in ("", "turned_")], axis=1)


class _Pairs(NamedTuple):
    first: Integers
    second: Integers
    is_same: Mask
    """Whether the two are even the same picture."""
    is_turned: Mask


def _signatures(
    keys: Keys, thumbnails: Reader, labels: Integers, classes: Sequence[str], comparable: Mask, rows: Integers
) -> Signatures:
    """`rows` are the different images."""
    signatures = np.zeros(len(keys), SIGNATURE)
    signatures["key"] = keys
    if not comparable.any():
        return signatures
    for chunk in _chunks(len(keys)):
        own, pixels = signatures[chunk[0] : chunk[-1] + 1], thumbnails(chunk)
        grey = _grey(pixels)
        own["hash"], own["edges"], own["needed"] = _hash(grey), _edges(grey), _needed(grey)
        grey = posed(grey, poses_of(grey))
        own["turned_hash"], own["turned_edges"] = _hash(grey), _edges(grey)
    # Turning can change the class, as with arrows. The class's name in the hash keeps such images apart.
    signatures["turned_hash"] ^= text_keys(map(folded, classes))[labels, np.newaxis]
    signatures["turned_hash"][~comparable | ~signatures["hash"].any(axis=1)] = 0
    signatures["hash"][~comparable] = 0
    # In a class of aligned images, such as X-rays or a fixed camera's, different ones are alike too.
    alike = _mean_correlation(signatures["edges"], rows, labels)[labels]
    strict = np.minimum(_TIGHTEST, 1 - (1 - _LOOSEST) * (1 - alike) ** 3)
    signatures["needed"] = np.maximum(signatures["needed"], strict)
    return signatures


def _confirmed(
    proposed: tuple[Integers, Integers], signatures: Signatures, read: Reader, are_turned: bool = False
) -> _Pairs:
    first, second = proposed
    near, same = np.zeros((2, len(first)), bool)
    is_turned = np.full(len(first), are_turned)
    for chunk in _chunks(len(first)):
        needed = np.maximum(signatures["needed"][first[chunk]], signatures["needed"][second[chunk]])
        ours, theirs = _side_by_side(read(first[chunk]), read(second[chunk]), is_turned[chunk])
        near[chunk], same[chunk] = _compare(ours, theirs, needed)
    return _Pairs(first[near], second[near], same[near] & ~is_turned[near], is_turned[near])


def _of_one_part(pairs: _Pairs, templates: Templates, read: Reader, labels: Integers) -> _Pairs:
    """`pairs` without those of different parts that only share a template."""
    stays = np.ones(len(pairs.first), bool)
    doubtful = np.flatnonzero(templates.are_aligned[pairs.first])
    for chunk in (doubtful[places] for places in _chunks(len(doubtful))):
        first, second = pairs.first[chunk], pairs.second[chunk]
        ours, theirs = _side_by_side(read(first), read(second), pairs.is_turned[chunk])
        stays[chunk] = templates.agree(first, _levels(ours), _levels(theirs), labels[first] == labels[second])
    return _Pairs._make(column[stays] for column in pairs)


def _side_by_side(first: Thumbnails, second: Thumbnails, is_turned: Mask) -> tuple[Thumbnails, Thumbnails]:
    """The pairs, with the second of each turned pair in the pose of its first."""
    if is_turned.any():
        ours, theirs = (poses_of(_grey(own)) & is_turned[:, np.newaxis] for own in (first, second))
        second = posed(posed(second, theirs), ours, undo=True)
    return first, second


def near_copy_sets(signatures: Signatures) -> Integers:
    """For each of `signatures` [N], a number that it shares with its copies and near-copies."""
    _, rows, inverse = np.unique(signatures["key"], return_index=True, return_inverse=True)
    return components(len(rows), *_alike_pairs(signatures[rows], _SLACK_ALONE))[inverse]


def components(count: int, first: Integers, second: Integers) -> Integers:
    """For each of `count` nodes, the lowest node that the edges from `first` to `second` connect it to."""
    root = np.arange(count)
    while (root[first] != root[second]).any():
        ends = np.sort([root[first], root[second]], axis=0)
        np.minimum.at(root, ends[1], ends[0])
        while (root[root] != root).any():
            root = root[root]
    return root


def _chunks(count: int) -> Iterator[Integers]:
    return (np.arange(start, min(count, start + _CHUNK)) for start in range(0, count, _CHUNK))


def _grey(thumbnails: Thumbnails) -> NDArray[np.int16]:
    """[N, 16, 16] from 0 to 2550, weighted as JPEG weighs the brightness that it keeps best."""
    red, green, blue = (thumbnails[..., channel].astype(np.int16) for channel in range(3))
    return 3 * red + 6 * green + blue


def _steps(grey: NDArray[np.int16], every: int = 1) -> NDArray[np.int16]:
    """[N, 480 / `every`]: the differences between neighbouring pixels, along some rows and columns."""
    across, down = np.diff(grey[:, ::every], axis=2), np.diff(grey[:, :, ::every], axis=1)
    return np.concatenate([across.reshape(len(grey), -1), down.reshape(len(grey), -1)], axis=1)


def _levels(thumbnails: Thumbnails) -> Floats:
    return (_grey(thumbnails).reshape(len(thumbnails), -1) / 10).astype(np.float32)


def _hash(grey: NDArray[np.int16]) -> Keys:
    """[N, 2]"""
    import dhash

    # Each pixel's overlap with each cell. Whole numbers keep the sums the same on every processor.
    cells = np.eye(_HASH_SIDE, dtype=np.float32).repeat(THUMBNAIL_SIDE, axis=0)
    overlap = cells.reshape(THUMBNAIL_SIDE, _HASH_SIDE, _HASH_SIDE).sum(axis=1)
    sums = np.kron(overlap, overlap).T @ grey.reshape(len(grey), -1).T.astype(np.float32)
    # Given an array for each cell, the library hashes all the images at once.
    hashes = dhash.dhash_row_col(list(sums.astype(np.int32) // (10 * THUMBNAIL_SIDE**2)))
    return np.array(hashes).T.view(np.uint64)


def _edges(grey: NDArray[np.int16]) -> Keys:
    """[N, 2, 4]"""
    steps = _steps(grey, every=2)
    least = np.abs(steps).sum(axis=1, keepdims=True, dtype=np.int32) // (3 * steps.shape[1])
    marked = np.stack([steps > least, steps < -least], axis=1)
    return np.pad(np.packbits(marked, axis=2), ((0, 0), (0, 0), (0, 2))).view("<u8")


def _needed(grey: NDArray[np.int16]) -> NDArray[np.float64]:
    """How closely a near-copy's edges must correlate with each image's, going by its plain background."""
    pixels = grey.reshape(len(grey), -1)
    low, high = pixels.min(axis=1, keepdims=True), pixels.max(axis=1, keepdims=True)
    margin = (high - low) // 32
    darkest, brightest = (
        _bits(np.packbits(is_plain, axis=1).view(np.uint64))
        for is_plain in (pixels <= low + margin, pixels >= high - margin)
    )
    plain = np.maximum(darkest, brightest) / THUMBNAIL_SIDE**2
    return np.interp(plain, _PLAIN_BACKGROUND, (_LOOSEST, _TIGHTEST))


def _bits(words: Keys) -> Integers:
    """How many bits are set in each row of [N, …]."""
    by_word = np.bitwise_count(words).reshape(len(words), math.prod(words.shape[1:]))
    counts: Integers = np.einsum("ij->i", by_word.astype(np.int64))
    return counts


def _signature_correlation(first: Keys, second: Keys) -> NDArray[np.float64]:
    """Of N pairs of `edges` [N, 2, 4], read as vectors of −1, 0 and 1."""
    product = _bits(first & second) - _bits(first & second[:, ::-1])
    correlation: NDArray[np.float64] = product / np.sqrt(np.maximum(1, _bits(first) * _bits(second)))
    return correlation


def _alike_pairs(signatures: Signatures, slack: float, view: str = "") -> tuple[Integers, Integers]:
    """Pairs of rows that are neighbours in one of several sortings by hash, and have alike edges."""
    hashes, needed, count = signatures[f"{view}hash"], signatures["needed"], len(signatures)
    rows = np.flatnonzero(hashes[:, 0] | hashes[:, 1]).astype(np.uint64)
    across, down = np.ascontiguousarray(hashes.T)
    allowed = np.interp(needed, (_LOOSEST, _TIGHTEST), _DIFFERING_BITS).astype(np.uint8)
    # With the row in a key's low bits, a plain sort gives the order and breaks ties alike everywhere.
    row_mask, pairs = np.uint64(2 ** count.bit_length() - 1), []
    for word in (across[rows], down[rows]):
        for turn in _ROTATIONS:
            turned = word << np.uint64(turn) | word >> np.uint64(-turn % 64)
            order = (np.sort(turned & ~row_mask | rows) & row_mask).astype(np.int64)
            one, other, most = across[order], down[order], allowed[order]
            for gap in (1, 2):
                bits = np.bitwise_count(one[gap:] ^ one[:-gap]) + np.bitwise_count(other[gap:] ^ other[:-gap])
                close = np.flatnonzero(bits <= np.minimum(most[gap:], most[:-gap]))
                ends = order[close], order[close + gap]
                pairs.append(np.minimum(*ends) * count + np.maximum(*ends))
    ordered = np.sort(np.concatenate(pairs))
    first, second = np.divmod(ordered[np.diff(ordered, prepend=-1) > 0], count or 1)
    edges, is_alike = np.ascontiguousarray(signatures[f"{view}edges"]), np.zeros(len(first), bool)
    for chunk in _chunks(len(first)):
        ours, theirs = first[chunk], second[chunk]
        correlation = _signature_correlation(edges.take(ours, axis=0), edges.take(theirs, axis=0))
        is_alike[chunk] = correlation >= 1 - slack * np.sqrt(1 - np.maximum(needed[ours], needed[theirs]))
    return first[is_alike], second[is_alike]


def _mean_correlation(edges: Keys, rows: Integers, labels: Integers) -> NDArray[np.float64]:
    """For each class, the mean correlation of different images. The order of `rows` is as good as random."""
    by_label = rows[np.argsort(labels[rows], kind="stable")]
    sizes = np.bincount(labels[by_label], minlength=labels.max() + 1)
    rank = np.arange(len(by_label)) - (np.cumsum(sizes) - sizes)[labels[by_label]]
    later = np.flatnonzero((rank > 0) & (rank <= 64))
    first, second = by_label[later - 1], by_label[later]
    totals = np.bincount(labels[first], _signature_correlation(edges[first], edges[second]), len(sizes))
    # A small class may be just one burst, so it counts as if it had some unrelated images too.
    means: NDArray[np.float64] = np.maximum(0, totals) / np.clip(sizes - 1, 16, 64)
    return means


def _correlation_across_labels(edges: Keys, labels: Integers) -> float:
    """The median among images of different classes. Their order is as good as random."""
    later = np.flatnonzero(labels[1:] != labels[:-1])[:_CHUNK] + 1
    return float(np.median(_signature_correlation(edges[later - 1], edges[later]))) if len(later) > 4 else 0


def _compare(first: Thumbnails, second: Thumbnails, needed: NDArray[np.float64]) -> tuple[Mask, Mask]:
    """For N pairs: which are near-copies, and which are even the same picture."""
    greys = _grey(first), _grey(second)
    steps = [_steps(grey).astype(np.float32) for grey in greys]
    # The correlation of the steps' signed roots, in which a strong outline does not outweigh all the detail.
    product = steps[0] * steps[1]
    total = np.copysign(np.sqrt(np.abs(product)), product).sum(axis=1)
    near = total > needed * np.sqrt(np.abs(steps[0]).sum(axis=1) * np.abs(steps[1]).sum(axis=1))

    colour, grey = first[near].astype(np.int16) - second[near], greys[0][near] - greys[1][near]
    same = np.zeros(len(first), bool)
    same[near] = (np.abs(grey).max(axis=(1, 2)) <= 10 * _MOST_GREY_IN_ONE_PICTURE) & (
        np.abs(colour).max(axis=(1, 2, 3)) <= _MOST_COLOUR_IN_ONE_PICTURE
    )
    # The same shape in another colour is another picture. A change of exposure moves all channels alike.
    near[near] = np.abs(10 * colour - grey[..., None]).mean(axis=(1, 2, 3)) <= 10 * _MOST_TINT
    return near, same & near
