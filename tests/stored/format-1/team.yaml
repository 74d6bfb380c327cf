secrets: {TEAM: {to: team.example.test, from: {env: TEAM_KEY}}}
