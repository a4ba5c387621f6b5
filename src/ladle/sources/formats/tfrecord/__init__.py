"""TFRecord files, read without TensorFlow."""

from ladle.sources.formats.tfrecord.indexing import looks_like_tfrecord
from ladle.sources.formats.tfrecord.source import TFRecords

__all__ = ["TFRecords", "looks_like_tfrecord"]
