install: >-
  npm install --global --prefix /usr/local --cache /tmp/npm --no-fund --loglevel error
  @anthropic-ai/claude-code@2.1.358 && rm -r /tmp/npm
env:
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: 1
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: 1
  IS_SANDBOX: 1  # lets it skip permissions as root too
files:
  .claude.json: |
    {"hasCompletedOnboarding": true, "projects": {"/workspace": {"hasTrustDialogAccepted": true}}}
  .claude/settings.json: |
    {"skipDangerousModePermissionPrompt": true, "skipWebFetchPreflight": true}
# In the order in which Claude Code itself prefers them.
logins:
  - &bedrock
    name: bedrock
    when: CLAUDE_CODE_USE_BEDROCK
    secret: AWS_BEARER_TOKEN_BEDROCK
    details: {type: value}
    use: bedrock:${AWS_REGION}
    api: bedrock:${AWS_REGION}
    url: https://bedrock-runtime.${AWS_REGION}.amazonaws.com
    base_url: $ANTHROPIC_BEDROCK_BASE_URL
    with_base_url: {env: {ANTHROPIC_BEDROCK_BASE_URL: "${BASE_URL}"}}
    env: {CLAUDE_CODE_USE_BEDROCK: 1}
    from_host:
      AWS_REGION: ${AWS_REGION:-${AWS_DEFAULT_REGION:-us-east-1}}
      <<: &models
        ANTHROPIC_MODEL: $ANTHROPIC_MODEL
        ANTHROPIC_DEFAULT_OPUS_MODEL: $ANTHROPIC_DEFAULT_OPUS_MODEL
        ANTHROPIC_DEFAULT_SONNET_MODEL: $ANTHROPIC_DEFAULT_SONNET_MODEL
        ANTHROPIC_DEFAULT_HAIKU_MODEL: $ANTHROPIC_DEFAULT_HAIKU_MODEL
  - {<<: *bedrock, secret: AWS, details: {type: aws-sigv4}}
  - <<: *bedrock
    secret: AWS
    details: {type: aws-sigv4, from: {command: [aws, configure, export-credentials], ttl: 600}}
  - &anthropic
    name: token
    secret: ANTHROPIC_AUTH_TOKEN
    use: claude-code
    api: anthropic
    url: https://api.anthropic.com
    base_url: $ANTHROPIC_BASE_URL
    with_base_url: {env: {ANTHROPIC_BASE_URL: "${BASE_URL}"}}
    from_host: *models
  - <<: *anthropic
    name: api-key
    secret: ANTHROPIC_API_KEY
    files:
      .claude.json: '{"customApiKeyResponses": {"approved": ["${ANTHROPIC_API_KEY: -20}"]}}'
  - {<<: *anthropic, name: subscription, secret: CLAUDE_CODE_OAUTH_TOKEN}
interactive: [claude, "${ARGS}", --dangerously-skip-permissions]
prompt: [claude, -p, "${ARGS}", --dangerously-skip-permissions, --, "${PROMPT}"]
model: [--model, "${MODEL}"]
resume: [--resume, "${LAST}"]  # in a terminal, --continue passes over what a prompt began
conversations: .claude/projects
transcripts: projects/*/*.jsonl
skills: .claude/skills
mcp:
  file: .claude.json
  key: mcpServers
  transports:
    stdio: {command: "${COMMAND}", args: "${ARGS}"}
    sse: {type: sse, url: "${URL}", headers: "${HEADERS}"}
    streamable-http: {type: http, url: "${URL}", headers: "${HEADERS}"}
personal:
  .claude/*.md:  # CLAUDE.md, and what it imports
  .claude/agents:
  .claude/commands:
  .claude/output-styles:
  .claude/rules:
  .claude/skills:
  .claude/keybindings.json:
  .claude/settings.json:
    [model, effortLevel, alwaysThinkingEnabled, outputStyle, language, attribution, includeCoAuthoredBy, permissions,
     theme, editorMode, spinnerTipsEnabled]
