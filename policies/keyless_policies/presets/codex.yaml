# What Codex needs, and the requests that it can do without.
use: [openai]
deny:
  - {host: ab.chatgpt.com, quiet: true}
  - {host: chatgpt.com, paths: [/backend-api/**], quiet: true}
  - {host: raw.githubusercontent.com, paths: [/openai/codex/main/announcement_tip.toml], quiet: true}
