"""The file that `keyless policy init` writes."""

from collections.abc import Sequence

from keyless_policies.editing import inline
from keyless_policies.load import load_policy
from keyless_policies.presets import PRESETS, preset_names

_TEMPLATE = """\
# A keyless policy. Use it with `keyless run -p FILE`. Saving it changes the sandboxes that are running.

# allowlist: only what a rule allows. public: HTTP(S) to any public host. none: nothing.
mode: allowlist

# Presets, and other policy files:
{presets}
use: {use}

# A host alone means ports 80 and 443. In paths, * is one segment and ** is any number.
allow:
  # - example.com
  # - {{host: api.github.com, methods: [GET], paths: ["/repos/acme/*/issues/**"]}}

# These win over everything else.
deny:
  # - {{host: "*.example.com", methods: [DELETE]}}

# Each is a variable in the sandbox. It holds a placeholder, which becomes the real value only toward `to`.
secrets:
  # MY_API_KEY:
  #   from: {{env: MY_API_KEY}}    # or {{file: F}}, {{dotenv: F}}, {{command: [...]}}
  #   to: [api.example.com]

# Checked by `keyless policy test FILE`.
tests:
  - {{request: "GET https://unlisted.example/", expect: deny}}
"""


def template(use: Sequence[str]) -> str:
    load_policy({"use": use})
    summaries = {
        name: (PRESETS / f"{name}.yaml").read_text().split("\n")[0][2:].split(". ")[0]
        for name in preset_names()
    }
    presets = "\n".join(f"#   {name:13}{summary.rstrip('.')}" for name, summary in summaries.items())
    return _TEMPLATE.format(presets=presets, use=inline(list(use)))
