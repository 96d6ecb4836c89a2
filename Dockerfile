# The operator and the sidecar. `make image` builds the same image with no registry.
# The Python package in it loads only where glibc is as new as this stage needs, so that is an old one.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes python3-venv
WORKDIR /source
COPY . .
RUN make binaries

FROM scratch
COPY --from=build /source/target/image/ /
USER 65532:65532
ENTRYPOINT ["/paceline"]
