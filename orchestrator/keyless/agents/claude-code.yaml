install: >-
  npm install --global --prefix /usr/local --cache /tmp/npm --no-fund --loglevel error
  @anthropic-ai/claude-code@2.1.358 && rm -r /tmp/npm
use: [claude-code]
env:
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: 1
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: 1
  IS_SANDBOX: 1  # lets it skip permissions as root too
files:
  .claude.json: |
    {"hasCompletedOnboarding": true,
     "projects": {"/workspace": {"hasTrustDialogAccepted": true}},
     "customApiKeyResponses": {"approved": ["${ANTHROPIC_API_KEY: -20}"]}}
  .claude/settings.json: |
    {"skipDangerousModePermissionPrompt": true, "skipWebFetchPreflight": true}
interactive: [claude, --dangerously-skip-permissions]
prompt: [claude, -p, --dangerously-skip-permissions, --, "${PROMPT}"]
