# An API on the company network, with a short-lived token that the host renews.
secrets:
  INVENTORY_TOKEN:
    from: {command: [gcloud, auth, print-identity-token], ttl: 1800}
    to:
      - {host: inventory.corp.example, private: true}
deny:
  - {host: inventory.corp.example, paths: ["/admin/**"]}
