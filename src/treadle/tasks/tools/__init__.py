"""The tools that a model can call in `episode.run`: Python functions, and those of MCP servers."""
