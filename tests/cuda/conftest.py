"""`make test` runs these on a simulated card. `make test-cuda` sets TEST_CARD, and runs them on that real one."""

import contextlib
import os
import warnings
from collections import Counter

import pytest
import torch

from tests.rigs.card import simulated_card

IS_REAL = "TEST_CARD" in os.environ


@pytest.fixture(autouse=True)
def _a_card_if_one_is_asked_for():
    if IS_REAL and not torch.cuda.is_available():
        pytest.fail(f"TEST_CARD={os.environ['TEST_CARD']}, but torch {torch.__version__} sees no GPU.", pytrace=False)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def real_card():
    if not IS_REAL:
        pytest.skip("needs a real GPU; see make test-cuda")


@pytest.fixture
def no_real_card():
    if IS_REAL:
        pytest.skip("is about the simulated card")


@pytest.fixture
def card():
    """Gives a function that counts the host's waits for the card so far, by the line that waited."""
    with _real_waits() if IS_REAL else _simulated_waits() as waits:
        yield waits


@contextlib.contextmanager
def _simulated_waits():
    with simulated_card() as card:
        yield card.waits.copy


@contextlib.contextmanager
def _real_waits():
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: Counter(f"{each.filename}:{each.lineno}" for each in seen if "synchronizing" in str(each))
        finally:
            torch.cuda.set_sync_debug_mode("default")
