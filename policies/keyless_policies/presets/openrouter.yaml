# OpenRouter's model APIs, without those that manage keys and credit.
allow: &endpoints
  - host: openrouter.ai:443
    methods: [POST]
    paths: [/api/v1/chat/completions, /api/v1/completions, /api/v1/responses, /api/v1/messages, /api/v1/embeddings]
  - host: openrouter.ai:443
    methods: [GET]
    paths:
      - /api/v1/models
      - /api/v1/models/count
      - /api/v1/models/user
      - /api/v1/models/*/*/endpoints
      - /api/v1/model/*/*
      - /api/v1/embeddings/models
      - /api/v1/providers
      - /api/v1/generation
secrets:
  OPENROUTER_API_KEY:
    to: *endpoints
