# What the Gemini CLI needs, and the requests that it can do without.
use: [gemini]
deny:
  - {host: play.googleapis.com, paths: [/log], quiet: true}
