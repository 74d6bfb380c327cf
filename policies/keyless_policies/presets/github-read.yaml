# Cloning from GitHub and reading its REST API. Git fetches with a POST. GraphQL can write, so it is left out.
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
  - &fetching
    host: github.com:443
    methods: [POST]
    paths: [/*/*/git-upload-pack, /*/*/info/lfs/objects/batch]
  - {host: "github-cloud.githubusercontent.com:443", methods: [GET]}  # LFS objects
secrets:
  GITHUB_TOKEN:
    to: [*downloads, *raw, *archives, *reading, *fetching]
