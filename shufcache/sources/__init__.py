"""Records from the files that people have. Each source reads its files in sorted order, and a cache depends on them."""

from shufcache.sources._files import files
from shufcache.sources._image_folder import image_folder
from shufcache.sources._jsonl import jsonl
from shufcache.sources._parquet import parquet
from shufcache.sources._tar import tar
from shufcache.sources._text import text_lines
from shufcache.sources._tfrecord import tfrecord

__all__ = ["files", "image_folder", "jsonl", "parquet", "tar", "text_lines", "tfrecord"]
