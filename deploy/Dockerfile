# From the top of the tree:
#
#   docker build -f deploy/Dockerfile -t ringbolt .
#
# Run it with --security-opt seccomp=deploy/seccomp.json: Docker's own profile blocks io_uring.

FROM docker.io/library/rust:1-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends jq
WORKDIR /src
COPY . .
RUN scripts/notices /notices
RUN cargo build --release --locked --bin ringbolt

FROM docker.io/library/debian:bookworm-slim
# The system's CAs verify the ACME directory, and backends that are reached over TLS.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/*
# A new volume takes the owner of the folder that it covers.
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/ringbolt /run/ringbolt
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/ringbolt/
COPY --from=build /notices/ /usr/share/doc/ringbolt/
COPY --from=build /src/target/release/ringbolt /usr/local/bin/ringbolt
# The user has no home. With this, --acme keeps its storage where a configuration file does.
ENV XDG_STATE_HOME=/var/lib
# The control socket needs a folder that stays writable under --read-only.
VOLUME /run/ringbolt
USER 65532:65532
EXPOSE 8443 8443/udp 9464
ENTRYPOINT ["ringbolt"]
CMD ["serve", "--listen", "0.0.0.0:8443"]
