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
    [analytics]
    enabled = false
    [features]
    api_key_model_discovery = false
    plugins = false
    [projects."/workspace"]
    trust_level = "trusted"
# Its own sandbox needs namespaces, which a container does not give.
interactive: [codex, --dangerously-bypass-approvals-and-sandbox]
prompt: [codex, exec, --dangerously-bypass-approvals-and-sandbox, --, "${PROMPT}"]
