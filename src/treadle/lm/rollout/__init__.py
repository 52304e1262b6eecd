"""The language-model worker, which turns a lease into a group of scored episodes."""
