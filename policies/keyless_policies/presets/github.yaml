# Git, LFS, issues, pull requests and releases on GitHub. Settings, keys and hooks cannot be changed by REST.
allow:
  - &downloads
    host: github.com:443
    methods: [GET, HEAD]
    paths: [/*/*/info/refs, /*/*/info/lfs/**, /*/*/archive/**, /*/*/releases/**, /*/*/raw/**]
    follow: [redirects]
  - &raw {host: "raw.githubusercontent.com:443", methods: [GET, HEAD]}
  - &archives {host: "codeload.github.com:443", methods: [GET, HEAD]}
  - &reading
    host: api.github.com:443
    methods: [GET, HEAD]
    paths: [/, /repos/**, /repositories/**, /search/*, /user, /user/repos, /users/**, /orgs/*/repos, /rate_limit]
    follow: [redirects]
  - &git
    host: github.com:443
    methods: [POST]
    paths: [/*/*/git-upload-pack, /*/*/git-receive-pack, /*/*/info/lfs/**]
  - &writing
    host: api.github.com:443
    methods: [POST, PUT, PATCH, DELETE]
    paths:
      - /graphql
      - /repos/*/*/issues/**
      - /repos/*/*/pulls/**
      - /repos/*/*/contents/**
      - /repos/*/*/git/**
      - /repos/*/*/labels/**
      - /repos/*/*/releases/**
  - &assets {host: "uploads.github.com:443", methods: [POST], paths: [/repos/*/*/releases/**]}
  # LFS objects. GitHub issues a second token for these hosts, so the key is not bound to them.
  - {host: "github-cloud.githubusercontent.com:443", methods: [GET]}
  - {host: "github-cloud.s3.amazonaws.com:443", methods: [GET, PUT]}
  - {host: "lfs.github.com:443", methods: [POST]}
secrets:
  GITHUB_TOKEN:
    to: [*downloads, *raw, *archives, *reading, *git, *writing, *assets]
