# Amazon Bedrock's model APIs in us-east-1, or as in bedrock:eu-west-1.
allow: &endpoints
  - host: bedrock-runtime.REGION.amazonaws.com:443
    methods: [POST]
    paths:  # a model's ARN has one escaped slash
      - /model/*/invoke
      - /model/*/*/invoke
      - /model/*/invoke-with-response-stream
      - /model/*/*/invoke-with-response-stream
      - /model/*/converse
      - /model/*/*/converse
      - /model/*/converse-stream
      - /model/*/*/converse-stream
      - /model/*/count-tokens
      - /model/*/*/count-tokens
  - host: bedrock.REGION.amazonaws.com:443
    methods: [GET]
    paths: [/inference-profiles, /inference-profiles/*, /inference-profiles/*/*, /foundation-models]
secrets:
  AWS:
    type: aws-sigv4
    to: *endpoints
