# Anthropic's Messages API.
allow: &endpoints
  - host: api.anthropic.com:443
    methods: [POST]
    paths: [/v1/messages, /v1/messages/count_tokens]
  - host: api.anthropic.com:443
    methods: [GET]
    paths: [/v1/models, /v1/models/*]
secrets:
  ANTHROPIC_API_KEY:
    to: *endpoints
