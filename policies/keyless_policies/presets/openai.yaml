# OpenAI's model APIs. A GET of /v1/responses opens its WebSocket.
allow: &endpoints
  - host: api.openai.com:443
    methods: [POST]
    paths:
      - /v1/responses
      - /v1/responses/compact
      - /v1/responses/input_tokens
      - /v1/responses/*/cancel
      - /v1/chat/completions
      - /v1/completions
      - /v1/embeddings
      - /v1/moderations
  - host: api.openai.com:443
    methods: [GET]
    paths: [/v1/responses, /v1/responses/*, /v1/responses/*/input_items, /v1/models, /v1/models/*]
secrets:
  OPENAI_API_KEY:
    to: *endpoints
