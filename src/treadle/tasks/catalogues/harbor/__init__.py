"""Harbor's task folders, played in Treadle's sandbox and without an image."""
