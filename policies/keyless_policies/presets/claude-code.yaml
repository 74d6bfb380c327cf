# What Claude Code needs, and the requests that it can do without.
use: [anthropic]
deny:
  # It takes a 404 here to mean that there is nothing to fetch, and warns of a 403.
  - host: api.anthropic.com
    paths: [/api/claude_code/**, /api/claude_cli/**, /api/claude_code_*, /api/directory/**, /api/hello]
    status: 404
    quiet: true
  - {host: api.anthropic.com, paths: [/api/event_logging/**, /api/eval/**], quiet: true}
