"""Records from the files that people have. Each source reads its files in sorted order, and a cache depends on them."""

from shufcache.sources.files import files
from shufcache.sources.image_folder import image_folder
from shufcache.sources.jsonl import jsonl
from shufcache.sources.parquet import parquet
from shufcache.sources.tar import tar
from shufcache.sources.text import text_lines
from shufcache.sources.tfrecord import tfrecord

__all__ = ["files", "image_folder", "jsonl", "parquet", "tar", "text_lines", "tfrecord"]
