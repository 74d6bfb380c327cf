install: >-
  npm install --global --prefix /usr/local --cache /tmp/npm --no-fund --loglevel error
  @google/gemini-cli@0.72.0 && rm -r /tmp/npm
use: [gemini-cli]
env:
  GEMINI_CLI_TRUST_WORKSPACE: true
files:
  .gemini/settings.json: |
    {"security": {"auth": {"selectedType": "gemini-api-key"}},
     "privacy": {"usageStatisticsEnabled": false},
     "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false}}
logins:
  - name: api-key
    secret: GEMINI_API_KEY
    api: gemini
    url: https://generativelanguage.googleapis.com
    base_url: $GOOGLE_GEMINI_BASE_URL
    with_base_url: {env: {GOOGLE_GEMINI_BASE_URL: "${BASE_URL}"}}
    from_host: {GEMINI_MODEL: $GEMINI_MODEL}
interactive: [gemini, --yolo, "${ARGS}"]
prompt: [gemini, --yolo, "${ARGS}", "--prompt=${PROMPT}"]
model: [--model, "${MODEL}"]
resume: [--resume, latest]
conversations: .gemini/tmp
transcripts: chats/*
skills: .gemini/skills
mcp:
  file: .gemini/settings.json
  key: mcpServers
  transports:
    stdio: {command: "${COMMAND}", args: "${ARGS}"}
    sse: {url: "${URL}", headers: "${HEADERS}"}
    streamable-http: {httpUrl: "${URL}", headers: "${HEADERS}"}
personal:
  .gemini/GEMINI.md:
  .gemini/commands:
  .gemini/skills:
  .gemini/settings.json: [general, ui, model, context]
