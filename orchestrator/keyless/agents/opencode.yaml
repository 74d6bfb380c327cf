install: >-
  npm install --global --prefix /usr/local --cache /tmp/npm --no-fund --loglevel error
  opencode-ai@1.19.5 && rm -r /tmp/npm
use: [opencode]
env:
  OPENCODE_DISABLE_AUTOUPDATE: 1
  OPENCODE_DISABLE_MODELS_FETCH: 1
  OPENCODE_DISABLE_LSP_DOWNLOAD: 1
files:  # or it fetches its plugin library at each start
  .config/opencode/node_modules/.keep: ""
  .config/opencode/package-lock.json: '{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "1.19.5"}}}}'
logins:
  - name: anthropic
    secret: ANTHROPIC_API_KEY
    use: anthropic
    api: anthropic
    url: https://api.anthropic.com
    base_url: $ANTHROPIC_BASE_URL
    env: {OPENCODE_CONFIG_CONTENT: '{"enabled_providers": ["anthropic"], "provider": {"anthropic": {"options": {"baseURL": "${BASE_URL}/v1"}}}}'}
  - name: openai
    secret: OPENAI_API_KEY
    use: openai
    api: openai
    url: https://api.openai.com/v1
    base_url: $OPENAI_BASE_URL
    env: {OPENCODE_CONFIG_CONTENT: '{"enabled_providers": ["openai"], "provider": {"openai": {"options": {"baseURL": "${BASE_URL}"}}}}'}
  - name: gemini
    providers: google
    secret: GEMINI_API_KEY
    use: gemini
    api: gemini
    url: https://generativelanguage.googleapis.com
    base_url: $GOOGLE_GEMINI_BASE_URL
    env:
      GOOGLE_GENERATIVE_AI_API_KEY: ${GEMINI_API_KEY}
      OPENCODE_CONFIG_CONTENT: '{"enabled_providers": ["google"], "provider": {"google": {"options": {"baseURL": "${BASE_URL}/v1beta"}}}}'
  - name: openrouter
    secret: OPENROUTER_API_KEY
    use: openrouter
    api: openrouter
    url: https://openrouter.ai/api/v1
    env: {OPENCODE_CONFIG_CONTENT: '{"enabled_providers": ["openrouter"], "provider": {"openrouter": {"options": {"baseURL": "${BASE_URL}"}}}}'}
interactive: [opencode, --auto, "${ARGS}"]
prompt: [opencode, run, --auto, "${ARGS}", --, "${PROMPT}"]
model: [--model, "${MODEL}"]
resume: [--continue]
conversations: .local/share/opencode
transcripts: opencode.db
skills: .config/opencode/skills
mcp:
  file: .config/opencode/opencode.json
  key: mcp
  transports:
    stdio: {type: local, command: "${WORDS}"}
    sse: {type: remote, url: "${URL}", headers: "${HEADERS}"}
    streamable-http: {type: remote, url: "${URL}", headers: "${HEADERS}"}
personal:
  .config/opencode/AGENTS.md:
  .config/opencode/agents:
  .config/opencode/commands:
  .config/opencode/skills:
  .config/opencode/opencode.json: [model, small_model, default_agent, agent, command]
  .config/opencode/tui.json: [theme, keybinds]
