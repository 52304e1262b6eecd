"""The sampling engine: token ids go in, and ids, log-probabilities and versions come out.

Four files explain a step. `requests` is the contract that every engine keeps, `engine` holds the
built-in engine and its scheduler, `runner` runs the model, and `sampling` draws the tokens.
`build` puts an engine together from a KV cache and a runner.
"""
