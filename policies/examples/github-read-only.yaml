# Clone and read one organisation's private repositories. Nothing can be pushed or posted.
secrets:
  GITHUB_TOKEN:
    to:
      - host: github.com
        methods: [GET]
        paths: [/acme/*/info/refs]
      - host: github.com
        methods: [POST]
        paths: [/acme/*/git-upload-pack]
      - host: api.github.com
        methods: [GET]
        paths: ["/repos/acme/**"]
