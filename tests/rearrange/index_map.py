"""The oracle: both ops as a NumPy index map, written from the definition alone."""

import math
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from support import assert_close, assert_same_bits, f64, random_array, run

import ck_jax as ck


@dataclass(frozen=True)
class Case:
    spatial: tuple
    window: tuple
    strides: int | tuple = 1
    dilation: int | tuple = 1
    padding: int | tuple = 0
    channels: int = 3
    groups: int | None = None
    channels_first: bool = False
    batch: tuple = (2,)

    @property
    def image_shape(self):
        if self.channels_first:
            return (*self.batch, self.channels, *self.spatial)
        return (*self.batch, *self.spatial, self.channels)

    @property
    def columns_shape(self):
        return (*self.batch, *self._sources().shape)

    def _options(self):
        names = "strides", "dilation", "padding", "groups", "channels_first"
        return {name: getattr(self, name) for name in names}

    def unfold(self, image):
        return ck.image_to_column(image, self.window, **self._options())

    def fold(self, columns, reduce="sum"):
        options = self._options()
        return ck.column_to_image(columns, self.spatial, self.window, reduce=reduce, **options)

    def _sources(self):
        """For each element of one image's columns, its flat index in the image; padding is last."""
        rank, groups = len(self.window), self.groups or 1
        strides, dilation = (np.broadcast_to(n, rank) for n in (self.strides, self.dilation))
        low, high = np.broadcast_to(self.padding, (rank, 2)).T
        reach = (np.array(self.window) - 1) * dilation + 1
        out = np.maximum((self.spatial + low + high - reach) // strides + 1, 0)

        *indices, channel = np.indices((*out, *self.window, self.channels), sparse=True)
        pixel, inside = 0, True
        for i, size in enumerate(self.spatial):
            place = indices[i] * strides[i] + indices[rank + i] * dilation[i] - low[i]
            pixel, inside = pixel * size + place, inside & (place >= 0) & (place < size)
        pixels, taps = math.prod(self.spatial), math.prod(self.window)
        flat = channel * pixels + pixel if self.channels_first else pixel * self.channels + channel
        flat = np.where(inside, flat, pixels * self.channels)

        flat = flat.reshape(math.prod(out), taps, groups, self.channels // groups)
        patch = taps * self.channels // groups
        features = (patch,) if self.groups is None else (groups, patch)
        if self.channels_first:
            return flat.transpose(2, 3, 1, 0).reshape(*features, *out)
        return flat.transpose(0, 2, 1, 3).reshape(*out, *features)

    @property
    def _flat_shape(self):
        return math.prod(self.batch), math.prod(self.spatial) * self.channels

    def expected_columns(self, image):
        flat = np.asarray(image).reshape(self._flat_shape)
        flat = np.concatenate([flat, np.zeros((len(flat), 1), flat.dtype)], axis=1)
        return flat[:, self._sources()].reshape(self.columns_shape)

    def expected_image(self, columns):
        """Sums in the type of `columns`."""
        (images, size), sources = self._flat_shape, self._sources().ravel()
        flat = np.zeros((images, size + 1), columns.dtype)
        np.add.at(flat, (slice(None), sources), columns.reshape(images, sources.size))
        return flat[:, :-1].reshape(self.image_shape)

    def coverage(self):
        """The number of windows over each pixel, or 1 where there is none."""
        return np.maximum(self.expected_image(np.ones(self.columns_shape)), 1)

    def assert_sums(self, image, columns, reduce="sum"):
        divisor = self.coverage() if reduce == "mean" else 1
        expected, magnitude = (
            self.expected_image(terms) / divisor for terms in (f64(columns), abs(f64(columns)))
        )
        assert image.dtype == columns.dtype
        assert_close(image, expected, magnitude=magnitude)

    def check(self, dtype="float32", reduce="sum", calls=2):
        """Runs both ops on random data."""
        image = random_array(self.image_shape, dtype, seed=1)
        columns = random_array(self.columns_shape, dtype, seed=2)
        unfolded, folded = run(
            lambda x, c: (self.unfold(x), self.fold(c, reduce)), image, columns, calls=calls
        )
        assert_same_bits(unfolded, self.expected_columns(image))
        self.assert_sums(folded, columns, reduce)


@st.composite
def cases(draw):
    """Small geometries of every kind, with at least one window."""
    rank = draw(st.integers(1, 3))
    axes = []
    for _ in range(rank):
        taps, stride, dilation = (draw(st.integers(1, most)) for most in (6 - rank, 4, 3))
        low, high = draw(st.integers(-1, 4)), draw(st.integers(-1, 4))
        size = max((taps - 1) * dilation + 1 - low - high, 1) + draw(st.integers(0, 12 // rank))
        axes.append((size, taps, stride, dilation, (low, high)))
    groups = draw(st.sampled_from([None, None, 1, 2, 3]))
    return Case(
        *zip(*axes, strict=True),
        channels=(groups or 1) * draw(st.sampled_from([1, 2, 3, 4])),
        groups=groups,
        channels_first=draw(st.booleans()),
        batch=draw(st.sampled_from([(), (1,), (3,), (2, 2)])),
    )
