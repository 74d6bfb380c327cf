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
      # Routes are named, as /repos/acme/** would also show webhooks, variables and leaked secrets.
      - host: api.github.com
        methods: [GET]
        withhold: [temp_clone_token]
        paths:
          - /repos/acme/*
          - /repos/acme/*/branches/**
          - /repos/acme/*/commits/**
          - /repos/acme/*/issues
          - /repos/acme/*/issues/*
          - /repos/acme/*/issues/*/comments
          - /repos/acme/*/pulls
          - /repos/acme/*/pulls/*
          - /repos/acme/*/pulls/*/comments
          - /repos/acme/*/pulls/*/files
      - host: api.github.com
        methods: [GET]
        paths: [/repos/acme/*/contents/**, /repos/acme/*/readme]
