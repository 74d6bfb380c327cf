# Google's Gemini API.
allow: &endpoints
  - host: generativelanguage.googleapis.com:443
    methods: [POST]
    paths:
      - /v1*/models/*:generateContent
      - /v1*/models/*:streamGenerateContent
      - /v1*/models/*:countTokens
      - /v1*/models/*:embedContent
      - /v1*/models/*:batchEmbedContents
      - /v1beta/openai/chat/completions
  - host: generativelanguage.googleapis.com:443
    methods: [GET]
    paths: [/v1*/models, /v1*/models/*]
secrets:
  GEMINI_API_KEY:
    to: *endpoints
