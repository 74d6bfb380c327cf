# The requests that OpenCode can do without. Its login brings the preset of its model's API.
deny:
  - {host: models.opencode.ai, quiet: true}
