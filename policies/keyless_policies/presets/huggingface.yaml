# Downloading models and data sets from Hugging Face, and its chat API.
allow:
  - &hub
    host: huggingface.co:443
    methods: [GET, HEAD]
    paths: [/api/models/**, /api/datasets/**, /api/resolve-cache/**, /api/whoami-v2, /**/resolve/**]
    follow: [redirects]
  - &listing
    host: huggingface.co:443
    methods: [POST]
    paths: [/api/models/**/paths-info/*, /api/datasets/**/paths-info/*]
  - &chat {host: "router.huggingface.co:443", methods: [POST], paths: [/v1/chat/completions]}
  # File storage. The Hub issues a second token for it, so the key is not bound to it.
  - {host: "*.hf.co:443", methods: [GET, HEAD]}
deny:
  - {host: huggingface.co, paths: [/api/**/xet-write-token/**]}
secrets:
  HF_TOKEN:
    to: [*hub, *listing, *chat]
