"""What the tests are run on: tiny models, made-up corpora, real servers and stand-in clusters."""
