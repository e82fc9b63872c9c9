"""Many runs from one command: sweep files, their distributions, and trials as processes."""
