"""OpenAI's and Anthropic's HTTP APIs, in front of whatever answers a `ChatRequest`.

Through the gateway, an agent that was written for one of those APIs trains unchanged. `server.py`
routes requests. Each API is one subclass of `api.ApiCall`, which turns a request's body into a
`ChatRequest`, and the `Reply` into that API's response or stream. `answering.py` waits for the
reply, and keeps the client waiting too.
"""
