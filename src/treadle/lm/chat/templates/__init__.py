"""Chat templates: what each one writes around turns and thoughts, found by letting it write sample conversations."""
