"""Made-up keys, and the authority that test servers get their certificates from."""

import ssl
from functools import cache

import trustme

KEY = "ghp_Zq8Xw3Vt6Rs9Pm2Lk5Jh7Gf4Dc1Ba0YuEiOn"
HOST = "api.example.test"

CA = trustme.CA()


@cache
def server_context(*, names=("*.example.test",), protocols=("http/1.1",), authority=CA, **validity):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names, **validity).configure_cert(context)
    context.set_alpn_protocols(protocols)
    return context
