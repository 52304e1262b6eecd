"""`treadle serve`, with or without learning from its traffic."""
