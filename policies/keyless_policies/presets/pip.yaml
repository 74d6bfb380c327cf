# Installing with pip or uv, from the indexes that pip is set up to use.
registries:
  - {client: pip, follow: [links, redirects]}
