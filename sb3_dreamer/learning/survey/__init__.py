"""What replay shows of the env as a whole: its units, its deadline, and the kind of rewards that it gives."""
