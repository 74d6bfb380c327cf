# Installing with apt, from the image's sources. It takes --root.
registries:
  - {client: apt, follow: [redirects]}
