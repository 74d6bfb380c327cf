"""Every override of mitmproxy's protocol layers. Each has a test that fails without it."""
