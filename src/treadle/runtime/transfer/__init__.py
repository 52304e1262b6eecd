"""Versions between processes: a small manifest, and checksummed blobs that any transport can carry."""
