"""OpenAI's and Anthropic's HTTP APIs, in front of whatever answers a `ChatRequest`."""
