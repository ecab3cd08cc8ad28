version: "2"
run:
  timeout: 10m
  allow-parallel-runners: true
linters:
  default: standard
  enable: [copyloopvar, errorlint, misspell, nolintlint, revive, unconvert]
  settings:
    misspell:
      locale: ""
  exclusions:
    presets: [std-error-handling]
    rules:
      - path: asmgen/ # avo is made to be imported that way
        text: dot-imports
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
