"""The public functions. They find a recipe's domain, place its parts, and start the loop."""
