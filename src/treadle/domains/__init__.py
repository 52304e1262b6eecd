"""What each kind of policy gives the one loop: language models, and control policies."""
