"""For testing code that uses a provider, and for testing a provider."""

from typing import TYPE_CHECKING

from keyless.testing.fake import FakeProvider

if TYPE_CHECKING:
    from keyless.testing.conformance import ProviderConformance

__all__ = ["FakeProvider", "ProviderConformance"]


def __getattr__(name: str) -> object:
    """Only the suite needs pytest."""
    if name != "ProviderConformance":
        raise AttributeError(f"module 'keyless.testing' has no attribute {name!r}")
    import pytest

    pytest.register_assert_rewrite("keyless.testing.conformance")
    from keyless.testing.conformance import ProviderConformance

    return ProviderConformance
