"""Records segments: the interpreter on values that know where they came from."""
