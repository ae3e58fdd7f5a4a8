# The image of an attached server or agent. From the top of the checkout:
#
#   docker build -f configs/Dockerfile -t postern:dev .
FROM --platform=$BUILDPLATFORM golang:1.27.3 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY cmd/postern cmd/postern
COPY host host
COPY modules modules
COPY sdk sdk
ARG TARGETARCH
ARG VERSION=dev
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -buildvcs=false \
    -ldflags "-s -w -X github.com/postern-project/postern/host/version.Version=$VERSION" -o /out/postern ./cmd/postern \
    && mkdir /data

FROM scratch
COPY --from=build /out/postern /postern
COPY --from=build --chown=65532:65532 /data /var/lib/postern
ENV POSTERN_DATA_DIR=/var/lib/postern
USER 65532:65532
EXPOSE 9345
ENTRYPOINT ["/postern"]
