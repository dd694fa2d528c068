# From the top of the tree:
#
#   docker build -f deploy/Dockerfile -t ringbolt .
#
# Run it with --security-opt seccomp=deploy/seccomp.json: Docker's own profile blocks io_uring.

FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --profile dist --locked --bin ringbolt

FROM debian:bookworm-slim
# The system's CAs verify backends that are reached over TLS.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/*
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/ringbolt/
COPY --from=build /src/target/dist/ringbolt /usr/local/bin/ringbolt
USER 65532:65532
EXPOSE 8443 9464
ENTRYPOINT ["ringbolt"]
CMD ["serve", "--listen", "0.0.0.0:8443"]
