from datetime import datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from keyless_certs import trust
from keyless_certs.authority import Authority


def verify(authority, leaf, name):
    PolicyBuilder().store(Store([authority.certificate])).build_server_verifier(name).verify(leaf, [])


@pytest.mark.parametrize(
    "name",
    [x509.DNSName("a.test"), x509.DNSName("long." * 30 + "test"), x509.IPAddress(ip_address("10.0.0.1"))],
)
def test_a_leaf_passes_strict_checks_under_its_own_authority_only(name):
    authority = Authority()
    leaf = authority.issue(str(name.value))
    verify(authority, leaf, name)
    with pytest.raises(VerificationError):
        verify(Authority(), leaf, name)


def test_the_bundle_has_the_public_roots_too_and_no_file_has_a_key():
    authority = Authority()
    files = trust.trust_files(authority.pem)
    assert files[trust.BUNDLE].startswith(authority.pem)
    assert files[trust.BUNDLE].count(b"BEGIN CERTIFICATE") > 50
    assert not any(b"PRIVATE KEY" in content for content in files.values())


def test_a_hosts_certificate_is_renewed_long_before_it_expires(monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=1)

    first = (issuer := Authority()).server_context("a.test")
    assert issuer.server_context("a.test") is first
    monkeypatch.setattr("keyless_certs.authority.datetime", Tomorrow)
    assert issuer.server_context("a.test") is not first
