# Git, LFS, issues, pull requests and releases on GitHub. Settings, keys and hooks cannot be changed by REST.
# The rules up to `git` are the same as in github-read.
allow:
  - &downloads
    host: github.com:443
    methods: [GET, HEAD]
    follow: [redirects]
    paths: [
      /*/*/info/refs, /*/*/info/lfs/locks, /*/*/archive/**, /*/*/raw/**, /*/*/releases, /*/*/releases/latest,
      /*/*/releases/tag/**, /*/*/releases/download/**, /*/*/releases/latest/download/*,
    ]
  - &raw {host: "raw.githubusercontent.com:443", methods: [GET, HEAD]}
  - &archives {host: "codeload.github.com:443", methods: [GET, HEAD]}
  # A repository's routes come in pairs, as later pages and redirects name it by its number.
  - &reading
    host: api.github.com:443
    methods: [GET, HEAD]
    follow: [redirects]
    withhold: [temp_clone_token]
    paths: [
      /, /rate_limit, /meta, /user, /user/repos, /user/*/repos, /orgs/*/repos, /organizations/*/repos, /users/*,
      /users/*/events, /users/*/events/public, /users/*/followers, /users/*/following, /users/*/gists,
      /users/*/orgs, /users/*/repos, /users/*/starred,
      /search/code, /search/commits, /search/issues, /search/labels, /search/repositories, /search/topics,
      /search/users,
      # The repository
      /repos/*/*, /repositories/*,
      /repos/*/*/activity, /repositories/*/activity,
      /repos/*/*/assignees, /repositories/*/assignees,
      /repos/*/*/assignees/*, /repositories/*/assignees/*,
      /repos/*/*/attestations/*, /repositories/*/attestations/*,
      /repos/*/*/codeowners/errors, /repositories/*/codeowners/errors,
      /repos/*/*/collaborators, /repositories/*/collaborators,
      /repos/*/*/collaborators/*, /repositories/*/collaborators/*,
      /repos/*/*/collaborators/*/permission, /repositories/*/collaborators/*/permission,
      /repos/*/*/community/profile, /repositories/*/community/profile,
      /repos/*/*/contributors, /repositories/*/contributors,
      /repos/*/*/deployments, /repositories/*/deployments,
      /repos/*/*/deployments/*, /repositories/*/deployments/*,
      /repos/*/*/deployments/*/statuses, /repositories/*/deployments/*/statuses,
      /repos/*/*/events, /repositories/*/events,
      /repos/*/*/forks, /repositories/*/forks,
      /repos/*/*/languages, /repositories/*/languages,
      /repos/*/*/rules/branches/**, /repositories/*/rules/branches/**,
      /repos/*/*/rulesets, /repositories/*/rulesets,
      /repos/*/*/rulesets/*, /repositories/*/rulesets/*,
      /repos/*/*/stargazers, /repositories/*/stargazers,
      /repos/*/*/subscribers, /repositories/*/subscribers,
      /repos/*/*/topics, /repositories/*/topics,
      # History
      /repos/*/*/branches/**, /repositories/*/branches/**,
      /repos/*/*/comments, /repositories/*/comments,
      /repos/*/*/comments/*, /repositories/*/comments/*,
      /repos/*/*/commits/**, /repositories/*/commits/**,
      /repos/*/*/compare/**, /repositories/*/compare/**,
      /repos/*/*/git/commits/*, /repositories/*/git/commits/*,
      /repos/*/*/git/matching-refs/**, /repositories/*/git/matching-refs/**,
      /repos/*/*/git/ref/**, /repositories/*/git/ref/**,
      /repos/*/*/git/refs/**, /repositories/*/git/refs/**,
      /repos/*/*/git/tags/*, /repositories/*/git/tags/*,
      /repos/*/*/git/trees/**, /repositories/*/git/trees/**,
      /repos/*/*/tags, /repositories/*/tags,
      # Issues
      /repos/*/*/issue-types, /repositories/*/issue-types,
      /repos/*/*/issues, /repositories/*/issues,
      /repos/*/*/issues/*, /repositories/*/issues/*,
      /repos/*/*/issues/*/assignees/*, /repositories/*/issues/*/assignees/*,
      /repos/*/*/issues/*/comments, /repositories/*/issues/*/comments,
      /repos/*/*/issues/*/dependencies/blocked_by, /repositories/*/issues/*/dependencies/blocked_by,
      /repos/*/*/issues/*/dependencies/blocking, /repositories/*/issues/*/dependencies/blocking,
      /repos/*/*/issues/*/events, /repositories/*/issues/*/events,
      /repos/*/*/issues/*/issue-field-values, /repositories/*/issues/*/issue-field-values,
      /repos/*/*/issues/*/labels, /repositories/*/issues/*/labels,
      /repos/*/*/issues/*/parent, /repositories/*/issues/*/parent,
      /repos/*/*/issues/*/reactions, /repositories/*/issues/*/reactions,
      /repos/*/*/issues/*/relates_to, /repositories/*/issues/*/relates_to,
      /repos/*/*/issues/*/sub_issues, /repositories/*/issues/*/sub_issues,
      /repos/*/*/issues/*/timeline, /repositories/*/issues/*/timeline,
      /repos/*/*/issues/comments/*, /repositories/*/issues/comments/*,
      /repos/*/*/issues/comments/*/reactions, /repositories/*/issues/comments/*/reactions,
      /repos/*/*/issues/events/*, /repositories/*/issues/events/*,
      /repos/*/*/labels/**, /repositories/*/labels/**,
      /repos/*/*/milestones, /repositories/*/milestones,
      /repos/*/*/milestones/*, /repositories/*/milestones/*,
      /repos/*/*/milestones/*/labels, /repositories/*/milestones/*/labels,
      # Pull requests
      /repos/*/*/pulls, /repositories/*/pulls,
      /repos/*/*/pulls/*, /repositories/*/pulls/*,
      /repos/*/*/pulls/*/comments, /repositories/*/pulls/*/comments,
      /repos/*/*/pulls/*/commits, /repositories/*/pulls/*/commits,
      /repos/*/*/pulls/*/files, /repositories/*/pulls/*/files,
      /repos/*/*/pulls/*/merge, /repositories/*/pulls/*/merge,
      /repos/*/*/pulls/*/merge-async/*, /repositories/*/pulls/*/merge-async/*,
      /repos/*/*/pulls/*/requested_reviewers, /repositories/*/pulls/*/requested_reviewers,
      /repos/*/*/pulls/*/reviews, /repositories/*/pulls/*/reviews,
      /repos/*/*/pulls/*/reviews/*, /repositories/*/pulls/*/reviews/*,
      /repos/*/*/pulls/*/reviews/*/comments, /repositories/*/pulls/*/reviews/*/comments,
      /repos/*/*/pulls/comments/*, /repositories/*/pulls/comments/*,
      /repos/*/*/pulls/comments/*/reactions, /repositories/*/pulls/comments/*/reactions,
      /repos/*/*/stacks, /repositories/*/stacks,
      /repos/*/*/stacks/*, /repositories/*/stacks/*,
      # Releases
      /repos/*/*/releases, /repositories/*/releases,
      /repos/*/*/releases/*, /repositories/*/releases/*,
      /repos/*/*/releases/*/assets, /repositories/*/releases/*/assets,
      /repos/*/*/releases/*/reactions, /repositories/*/releases/*/reactions,
      /repos/*/*/releases/tags/**, /repositories/*/releases/tags/**,
      # Checks and runs
      /repos/*/*/actions/artifacts, /repositories/*/actions/artifacts,
      /repos/*/*/actions/artifacts/*, /repositories/*/actions/artifacts/*,
      /repos/*/*/actions/caches, /repositories/*/actions/caches,
      /repos/*/*/actions/jobs/*, /repositories/*/actions/jobs/*,
      /repos/*/*/actions/runs, /repositories/*/actions/runs,
      /repos/*/*/actions/runs/*, /repositories/*/actions/runs/*,
      /repos/*/*/actions/runs/*/artifacts, /repositories/*/actions/runs/*/artifacts,
      /repos/*/*/actions/runs/*/attempts/*, /repositories/*/actions/runs/*/attempts/*,
      /repos/*/*/actions/runs/*/attempts/*/jobs, /repositories/*/actions/runs/*/attempts/*/jobs,
      /repos/*/*/actions/runs/*/jobs, /repositories/*/actions/runs/*/jobs,
      /repos/*/*/actions/runs/*/timing, /repositories/*/actions/runs/*/timing,
      /repos/*/*/actions/workflows, /repositories/*/actions/workflows,
      /repos/*/*/actions/workflows/*, /repositories/*/actions/workflows/*,
      /repos/*/*/actions/workflows/*/runs, /repositories/*/actions/workflows/*/runs,
      /repos/*/*/check-runs/*, /repositories/*/check-runs/*,
      /repos/*/*/check-runs/*/annotations, /repositories/*/check-runs/*/annotations,
      /repos/*/*/check-suites/*, /repositories/*/check-suites/*,
      /repos/*/*/check-suites/*/check-runs, /repositories/*/check-suites/*/check-runs,
      /repos/*/*/statuses/**, /repositories/*/statuses/**,
      # Findings in code and dependencies
      /repos/*/*/code-scanning/alerts, /repositories/*/code-scanning/alerts,
      /repos/*/*/code-scanning/alerts/*, /repositories/*/code-scanning/alerts/*,
      /repos/*/*/code-scanning/alerts/*/instances, /repositories/*/code-scanning/alerts/*/instances,
      /repos/*/*/dependabot/alerts, /repositories/*/dependabot/alerts,
      /repos/*/*/dependabot/alerts/*, /repositories/*/dependabot/alerts/*,
      /repos/*/*/dependency-graph/sbom, /repositories/*/dependency-graph/sbom,
      /repos/*/*/security-advisories, /repositories/*/security-advisories,
      /repos/*/*/security-advisories/*, /repositories/*/security-advisories/*,
    ]
  # These return a file's own bytes, so nothing is taken out of them.
  - &files
    host: api.github.com:443
    methods: [GET, HEAD]
    follow: [redirects]
    paths: [
      /repos/*/*/actions/artifacts/*/zip, /repositories/*/actions/artifacts/*/zip,
      /repos/*/*/actions/jobs/*/logs, /repositories/*/actions/jobs/*/logs,
      /repos/*/*/actions/jobs/*/steps/*/logs, /repositories/*/actions/jobs/*/steps/*/logs,
      /repos/*/*/actions/runs/*/attempts/*/logs, /repositories/*/actions/runs/*/attempts/*/logs,
      /repos/*/*/actions/runs/*/logs, /repositories/*/actions/runs/*/logs,
      /repos/*/*/contents/**, /repositories/*/contents/**,
      /repos/*/*/git/blobs/*, /repositories/*/git/blobs/*,
      /repos/*/*/license, /repositories/*/license,
      /repos/*/*/readme/**, /repositories/*/readme/**,
      /repos/*/*/releases/assets/*, /repositories/*/releases/assets/*,
      /repos/*/*/tarball/**, /repositories/*/tarball/**,
      /repos/*/*/zipball/**, /repositories/*/zipball/**,
    ]
  - &git
    host: github.com:443
    methods: [POST]
    paths: [
      /*/*/git-upload-pack, /*/*/git-receive-pack, /*/*/info/lfs/objects/batch,
      /*/*/info/lfs/locks, /*/*/info/lfs/locks/verify, /*/*/info/lfs/locks/*/unlock,
    ]
  - &graphql {host: "api.github.com:443", methods: [POST], paths: [/graphql]}
  - &writing
    host: api.github.com:443
    methods: [POST, PUT, PATCH, DELETE]
    withhold: [temp_clone_token]
    paths: [
      /repos/*/*/contents/**, /repos/*/*/git/blobs, /repos/*/*/git/commits, /repos/*/*/git/refs/**,
      /repos/*/*/git/tags, /repos/*/*/git/trees,
      /repos/*/*/issues, /repos/*/*/issues/*, /repos/*/*/issues/*/assignees, /repos/*/*/issues/*/comments,
      /repos/*/*/issues/*/dependencies/blocked_by, /repos/*/*/issues/*/dependencies/blocked_by/*,
      /repos/*/*/issues/*/issue-field-values, /repos/*/*/issues/*/issue-field-values/*,
      /repos/*/*/issues/*/labels/**, /repos/*/*/issues/*/lock, /repos/*/*/issues/*/reactions,
      /repos/*/*/issues/*/reactions/*, /repos/*/*/issues/*/relates_to, /repos/*/*/issues/*/relates_to/*,
      /repos/*/*/issues/*/sub_issue, /repos/*/*/issues/*/sub_issues, /repos/*/*/issues/*/sub_issues/priority,
      /repos/*/*/issues/comments/*, /repos/*/*/issues/comments/*/pin, /repos/*/*/issues/comments/*/reactions,
      /repos/*/*/issues/comments/*/reactions/*, /repos/*/*/labels/**,
      /repos/*/*/pulls, /repos/*/*/pulls/*, /repos/*/*/pulls/*/comments,
      /repos/*/*/pulls/*/comments/*/replies, /repos/*/*/pulls/*/merge, /repos/*/*/pulls/*/merge-async,
      /repos/*/*/pulls/*/requested_reviewers, /repos/*/*/pulls/*/requested_reviewers/rerequest,
      /repos/*/*/pulls/*/reviews, /repos/*/*/pulls/*/reviews/*, /repos/*/*/pulls/*/reviews/*/dismissals,
      /repos/*/*/pulls/*/reviews/*/events, /repos/*/*/pulls/*/update-branch, /repos/*/*/pulls/comments/*,
      /repos/*/*/pulls/comments/*/reactions, /repos/*/*/pulls/comments/*/reactions/*,
      /repos/*/*/releases, /repos/*/*/releases/*, /repos/*/*/releases/*/reactions,
      /repos/*/*/releases/*/reactions/*, /repos/*/*/releases/assets/*,
    ]
  - &assets {host: "uploads.github.com:443", methods: [POST], paths: [/repos/*/*/releases/*/assets]}
  # LFS objects. GitHub issues a second token for these hosts, so the key is not bound to them.
  - {host: "github-cloud.githubusercontent.com:443", methods: [GET]}
  - {host: "github-cloud.s3.amazonaws.com:443", methods: [GET, PUT]}
  - {host: "lfs.github.com:443", methods: [POST]}
deny:
  - host: api.github.com
    paths: [/graphql]
    graphql:
      - tempCloneToken
      - recoveryCodes
      - regenerateEnterpriseIdentityProviderRecoveryCodes
      - verificationToken
      - regenerateVerifiableDomainToken
secrets:
  GITHUB_TOKEN:
    to: [*downloads, *raw, *archives, *reading, *files, *git, *graphql, *writing, *assets]
