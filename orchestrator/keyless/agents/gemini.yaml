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
interactive: [gemini, --yolo]
prompt: [gemini, --yolo, "--prompt=${PROMPT}"]
