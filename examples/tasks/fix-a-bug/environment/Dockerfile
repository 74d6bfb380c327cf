ARG KEYLESS_BASE=debian:trixie-slim
FROM $KEYLESS_BASE
WORKDIR /app
COPY median.py .
