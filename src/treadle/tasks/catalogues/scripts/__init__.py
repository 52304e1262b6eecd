"""Scripts that run under a catalogue's own Python, where Treadle is not installed."""
