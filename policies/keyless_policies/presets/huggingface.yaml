# Downloading models and data sets from Hugging Face, and its chat API.
# A repository is `owner/name`, or just `name` as in `gpt2`, so each route has two forms.
allow:
  - &files
    host: huggingface.co:443
    methods: [GET, HEAD]
    follow: [redirects]
    paths: [
      /*/*/resolve/*/*/**, /*/resolve/*/*/**, /datasets/*/*/resolve/*/*/**, /spaces/*/*/resolve/*/*/**,
      /api/resolve-cache/models/*/*/*/**, /api/resolve-cache/datasets/*/*/*/**,
      /api/resolve-cache/spaces/*/*/*/**,
    ]
  - &hub
    host: huggingface.co:443
    methods: [GET]
    follow: [redirects]
    paths: [
      /api/whoami-v2, /api/agent-harnesses, /api/models, /api/datasets,
      /api/models/*/*, /api/models/*,
      /api/models/*/*/auth-check, /api/models/*/auth-check,
      /api/models/*/*/commits/**, /api/models/*/commits/**,
      /api/models/*/*/discussions, /api/models/*/discussions,
      /api/models/*/*/refs, /api/models/*/refs,
      /api/models/*/*/revision/**, /api/models/*/revision/**,
      /api/models/*/*/tree/**, /api/models/*/tree/**,
      /api/datasets/*/*, /api/datasets/*,
      /api/datasets/*/*/auth-check, /api/datasets/*/auth-check,
      /api/datasets/*/*/commits/**, /api/datasets/*/commits/**,
      /api/datasets/*/*/discussions, /api/datasets/*/discussions,
      /api/datasets/*/*/refs, /api/datasets/*/refs,
      /api/datasets/*/*/revision/**, /api/datasets/*/revision/**,
      /api/datasets/*/*/tree/**, /api/datasets/*/tree/**,
      /api/models/*/*/discussions/*, /api/datasets/*/*/discussions/*,
      /api/models/*/*/safetensors-metadata/**, /api/models/*/safetensors-metadata/**,
      /api/datasets/*/*/parquet/**, /api/datasets/*/*/croissant,
    ]
  - &xet-tokens
    host: huggingface.co:443
    methods: [GET]
    paths: [
      /api/models/*/*/xet-read-token/**, /api/models/*/xet-read-token/**,
      /api/datasets/*/*/xet-read-token/**, /api/datasets/*/xet-read-token/**,
    ]
  - &listing
    host: huggingface.co:443
    methods: [POST]
    paths: [
      /api/models/*/*/paths-info/**, /api/datasets/*/*/paths-info/**,
      # A wildcard in the short form would match every write to a repository named `paths-info`. So the
      # revision is `main`, is under `refs`, or has a digit, as a commit does and no route's name does.
      /api/models/*/paths-info/main, /api/models/*/paths-info/refs/**, /api/models/*/paths-info/*0*,
      /api/models/*/paths-info/*1*, /api/models/*/paths-info/*2*, /api/models/*/paths-info/*3*,
      /api/models/*/paths-info/*4*, /api/models/*/paths-info/*5*, /api/models/*/paths-info/*6*,
      /api/models/*/paths-info/*7*, /api/models/*/paths-info/*8*, /api/models/*/paths-info/*9*,
      /api/datasets/*/paths-info/main, /api/datasets/*/paths-info/refs/**, /api/datasets/*/paths-info/*0*,
      /api/datasets/*/paths-info/*1*, /api/datasets/*/paths-info/*2*, /api/datasets/*/paths-info/*3*,
      /api/datasets/*/paths-info/*4*, /api/datasets/*/paths-info/*5*, /api/datasets/*/paths-info/*6*,
      /api/datasets/*/paths-info/*7*, /api/datasets/*/paths-info/*8*, /api/datasets/*/paths-info/*9*,
    ]
  - &chat {host: "router.huggingface.co:443", methods: [POST], paths: [/v1/chat/completions]}
  # File storage, which takes signed URLs or the captured token, and never the key.
  - {host: "*.hf.co:443", methods: [GET, HEAD]}
deny:
  # The short forms above match these too: for `gpt2`, or for a repository named `tree`, say.
  - host: huggingface.co
    paths: [
      /api/models/*/*/jwt, /api/models/*/jwt,
      /api/models/*/*/xet-write-token/**, /api/models/*/xet-write-token/**,
      /api/datasets/*/*/jwt, /api/datasets/*/jwt,
      /api/datasets/*/*/xet-write-token/**, /api/datasets/*/xet-write-token/**,
      /api/models/*/*/notebook/*/*/**, /api/datasets/*/*/notebook/*/*/**,
      /api/models/*/*/user-access-request/*, /api/datasets/*/*/user-access-request/*,
      # The whole API of an owner named `resolve` looks like a file.
      /api/*/resolve/**,
    ]
  - {host: "*.hf.co", methods: [POST], paths: [/v1/telemetry], quiet: true}
secrets:
  HF_TOKEN:
    to: [*files, *hub, *xet-tokens, *listing, *chat]
    capture:
      from: [*xet-tokens]
      fields: [accessToken, x-xet-access-token]
      to:
        - host: cas-server.xethub.hf.co:443
          methods: [GET]
          paths: &reconstructions [/v1/reconstructions, /v1/reconstructions/*, /v2/reconstructions/*]
        - {host: "cas-server.xethub-eu.hf.co:443", methods: [GET], paths: *reconstructions}
