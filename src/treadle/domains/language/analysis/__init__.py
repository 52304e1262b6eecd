"""`treadle eval` for a language model: its score, its errors, and its gain over another."""
