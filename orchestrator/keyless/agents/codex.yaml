install: >-
  npm install --global --prefix /usr/local --cache /tmp/npm --no-fund --loglevel error
  @openai/codex@0.177.4 && rm -r /tmp/npm
use: [codex]
env:
  CODEX_API_KEY: ${OPENAI_API_KEY}
files:
  .codex/auth.json: |
    {"auth_mode": "apikey", "OPENAI_API_KEY": "${OPENAI_API_KEY}"}
  .codex/config.toml: |
    check_for_update_on_startup = false
    model_provider = "openai"
    [analytics]
    enabled = false
    [features]
    api_key_model_discovery = false
    plugins = false
    [projects."/workspace"]
    trust_level = "trusted"
logins:
  - name: api-key
    secret: OPENAI_API_KEY
    api: openai
    url: https://api.openai.com/v1
    base_url: $OPENAI_BASE_URL
    with_base_url:
      env: {OPENAI_BASE_URL: "${BASE_URL}"}
      files:  # a provider of its own, as few servers have OpenAI's WebSocket
        .codex/config.toml: |
          model_provider = "base-url"
          [model_providers.base-url]
          name = "base URL"
          base_url = "${BASE_URL}"
          env_key = "OPENAI_API_KEY"
# Its own sandbox needs namespaces, which a container does not give.
interactive: [codex, "${ARGS}", --dangerously-bypass-approvals-and-sandbox]
prompt: [codex, exec, "${ARGS}", --dangerously-bypass-approvals-and-sandbox, --, "${PROMPT}"]
model: [--model, "${MODEL}"]
resume: [resume, --last]
resume_interactive: [resume, --last, --include-non-interactive]
conversations: .codex/sessions
transcripts: "*.jsonl"
skills: .agents/skills
mcp:
  file: .codex/config.toml
  key: mcp_servers
  transports:
    stdio: {command: "${COMMAND}", args: "${ARGS}"}
    streamable-http: {url: "${URL}", http_headers: "${HEADERS}"}
personal:
  .codex/AGENTS.md:
  .codex/prompts:
  .agents/skills:
  .codex/config.toml:
    [model, model_reasoning_effort, model_reasoning_summary, model_verbosity, personality, developer_instructions, tui]
