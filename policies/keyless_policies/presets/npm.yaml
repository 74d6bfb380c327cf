# Installing with npm or pnpm, from the registries that npm is set up to use. No audit is uploaded.
registries:
  - {client: npm, follow: [redirects]}
