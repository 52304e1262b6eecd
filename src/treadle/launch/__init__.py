"""The public functions: a recipe becomes wired parts. The only package that knows them all."""
