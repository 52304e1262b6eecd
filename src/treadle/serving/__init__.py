"""A server that answers clients with a model, and keeps their rewards to learn from."""
