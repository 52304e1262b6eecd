"""The command line: each command calls a public function and puts its result into words."""
