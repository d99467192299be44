"""Having an instruction model label texts: what it is asked, how it is reached, and how its answers are checked."""
