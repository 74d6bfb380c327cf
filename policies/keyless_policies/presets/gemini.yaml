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
      - /v1*/models/*:predict
      - /v1*/interactions
      - /v1*/interactions/*/cancel
      - /v1beta/openai/chat/completions
      - /v1beta/openai/embeddings
      - /v1beta/openai/images/generations
  - host: generativelanguage.googleapis.com:443
    methods: [GET]
    paths:
      - /v1*/models
      - /v1*/models/*
      - /v1*/interactions/*
      - /v1beta/openai/models
      - /v1beta/openai/models/*
      - /v1beta/openai/models/models/*  # the list gives names that start with `models/`
secrets:
  GEMINI_API_KEY:
    to: *endpoints
