# Every key of a policy.
mode: allowlist
use: [anthropic, github-read, ./team.yaml]
allow:
  - open.example.test
  - {host: "*.docs.example.test", methods: [GET], paths: ["/guide/**"], follow: [redirects, links]}
  - {host: api.example.test, limit: {per_minute: 60, total: 3}}
  - {host: "db.example.test:80", protocol: tcp, private: true}
  - {host: pinned.example.test, protocol: tls}
  - 10.0.0.0/8:5000
deny:
  - {host: open.example.test, methods: [DELETE], status: 404, quiet: true}
registries:
  - {client: pip, methods: [GET], paths: ["/**"], follow: [links]}
secrets:
  GITHUB_TOKEN: {from: {env: GH_PAT}}
  TOKEN:
    to: [{host: api.example.test, paths: ["/v1/**"], limit: {total: 100}}]
    headers: [x-team-key]
    in: [header, query, path, body, websocket]
    prefix: ghp_
    phases: [main]
    exclusive: true
    scrub: true
  CLIENT:
    from: {command: [echo, made-up-client-secret], ttl: 300}
    to: [{host: auth.example.test, paths: [/token]}]
    capture: {fields: [access_token], to: [data.example.test], in: [header]}
  AWS: {type: aws-sigv4, from: {dotenv: aws.env}, to: [bucket.example.test]}
upstream:
  connect_to: {routed.example.test: "127.0.0.1:8443"}
  proxy: none
  no_proxy: [.corp.example]
tests:
  - {request: "GET https://open.example.test/", expect: allow, secrets: []}
  - {request: "DELETE https://open.example.test/", expect: deny}
  - {request: "GET https://a.docs.example.test/guide/x", expect: allow}
  - {request: "GET https://a.docs.example.test/guide/../x", expect: deny}
  - {request: "POST https://api.example.test/v1/x", expect: allow, secrets: [TOKEN]}
  - {request: "POST https://api.example.test/v1/x", expect: allow, secrets: [], phase: verifier}
  - {request: "GET https://team.example.test/", expect: allow, secrets: [TEAM]}
  - {request: "POST https://api.anthropic.com/v1/messages", expect: allow, secrets: [ANTHROPIC_API_KEY]}
  - {request: "GET https://api.github.com/repos/acme/app/issues", expect: allow, secrets: [GITHUB_TOKEN]}
  - {request: "POST https://github.com/acme/app.git/git-receive-pack", expect: deny}
  - {request: "GET http://10.1.2.3:5000/", expect: allow}
sandbox:
  memory: 1g
  copy: .
  copy-out: out
  env: {A: "1"}
