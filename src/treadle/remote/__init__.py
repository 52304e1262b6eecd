"""Workers and peers across the internet: a thin HTTP face on the same buffer and versions."""
