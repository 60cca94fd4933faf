"""Buffering of decoded images by shape until a batch is full, and restoration of the input order."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .ordered_map import MAX_PREFETCH_BYTES

MAX_BUFFERED_BYTES = MAX_PREFETCH_BYTES // 2  # 300 COCO images
MAX_BUCKET_BYTES = MAX_PREFETCH_BYTES // 8  # 32 COCO images use a third of this; one 12 MP image uses over half
# The maximum delay of an image with a rare shape, which blocks the log and the journal. At 64 batches, COCO's rare
# shapes reduce the mean batch size by about a tenth.
MAX_BUCKET_LAG_BATCHES, MAX_BUCKET_AGE_SECONDS = 64, 10.0
IDLE_POLLS_BEFORE_FLUSH = 5  # consecutive empty polls of the source: 0.25 s, which is longer than a decode


class BucketItem[Item](NamedTuple):
    item: Item
    shape: Hashable  # None if it needs no batch
    size_bytes: int
    retains_memory: bool  # until it is delivered in order, even if its batch ran much earlier


@dataclass
class ShapeBucket[Item]:
    shape: Any
    first_index: int  # the input index of its first item
    retained_bytes_before: int  # total retained by earlier items
    created_at: float = field(default_factory=time.monotonic)
    items: dict[int, Item] = field(default_factory=dict)  # by input index
    size_bytes: int = 0


class ShapeBucketer[Item]:
    """Groups items by shape into buckets of up to `get_batch_size()` items, with bounded memory and delay."""

    def __init__(self, get_batch_size: Callable[[], int]) -> None:
        self._get_batch_size = get_batch_size
        self._buckets: dict[Hashable, ShapeBucket[Item]] = {}  # oldest first
        self._item_count = self._retained_bytes = self.buffered_bytes = 0

    def iter_buckets(self, chunks: Iterable[Sequence[BucketItem[Item]]]) -> Iterator[ShapeBucket[Item]]:
        """Yield each bucket once it is full or expired. An empty chunk signals that the source is idle."""
        idle_poll_count = 0
        for chunk in chunks:
            idle_poll_count = 0 if chunk else idle_poll_count + 1
            for item in chunk:
                bucket = self._add_item(item)
                if (
                    item.shape is None
                    or len(bucket.items) >= self._get_batch_size()
                    or bucket.size_bytes >= MAX_BUCKET_BYTES
                ):
                    yield self._pop_bucket(item.shape)
            while self.buffered_bytes > MAX_BUFFERED_BYTES:
                yield self._pop_bucket(max(self._buckets, key=lambda shape: self._buckets[shape].size_bytes))
            if (
                self._buckets and idle_poll_count >= IDLE_POLLS_BEFORE_FLUSH
            ):  # one per poll, since more items may arrive
                yield self._pop_bucket(next(iter(self._buckets)))
            while self._buckets and self._is_expired(next(iter(self._buckets.values()))):
                yield self._pop_bucket(next(iter(self._buckets)))
        yield from map(self._pop_bucket, list(self._buckets))

    def _add_item(self, item: BucketItem[Item]) -> ShapeBucket[Item]:
        if item.shape not in self._buckets:
            self._buckets[item.shape] = ShapeBucket(item.shape, self._item_count, self._retained_bytes)
        bucket = self._buckets[item.shape]
        bucket.items[self._item_count] = item.item
        bucket.size_bytes += item.size_bytes
        self._item_count += 1
        self.buffered_bytes += item.size_bytes
        if item.retains_memory:
            self._retained_bytes += item.size_bytes
        return bucket

    def _pop_bucket(self, shape: Hashable) -> ShapeBucket[Item]:
        bucket = self._buckets.pop(shape)
        self.buffered_bytes -= bucket.size_bytes
        return bucket

    def _is_expired(self, bucket: ShapeBucket[Item]) -> bool:
        return (
            self._item_count - bucket.first_index > MAX_BUCKET_LAG_BATCHES * self._get_batch_size()
            or self._retained_bytes - bucket.retained_bytes_before > MAX_BUFFERED_BYTES
            or time.monotonic() - bucket.created_at > MAX_BUCKET_AGE_SECONDS
        )


def restore_order[Item](indexed_items: Iterable[dict[int, Item]]) -> Iterator[list[Item]]:
    """For each map of input index to item, yield the items that are now next in order, possibly none."""
    pending: dict[int, Item] = {}
    next_index = 0
    for items in indexed_items:
        pending |= items
        del items  # `pending` must hold the only references
        ready = []
        while next_index in pending:
            ready.append(pending.pop(next_index))
            next_index += 1
        yield ready
