# The operator and the sidecar. `make image` builds the same image with no registry.
FROM rust:1.95 AS build
WORKDIR /source
COPY . .
RUN make binaries

FROM scratch
COPY --from=build /source/target/image/ /
USER 65532:65532
ENTRYPOINT ["/paceline"]
