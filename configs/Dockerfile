# The image of an attached server or agent. From the top of the checkout:
#
#   docker build -f configs/Dockerfile -t postern:dev .
FROM --platform=$BUILDPLATFORM golang:1.27.3 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY cmd cmd
COPY host host
COPY modules modules
COPY sdk sdk
ARG TARGETARCH
ARG VERSION=dev
ENV CGO_ENABLED=0 GOFLAGS="-trimpath -buildvcs=false"
RUN export GOARCH=$TARGETARCH && ldflags="-s -w -X github.com/postern-project/postern/host/version.Version=$VERSION" \
    && go build -ldflags "$ldflags" -o /out/ ./cmd/postern \
    && go build -ldflags "$ldflags" -o /out/ -tags=tunnelonly ./cmd/postern-agent \
    && mkdir /data

FROM scratch
COPY --from=build /out/postern /out/postern-agent /
COPY --from=build --chown=65532:65532 /data /var/lib/postern
ENV POSTERN_DATA_DIR=/var/lib/postern
USER 65532:65532
EXPOSE 9345
ENTRYPOINT ["/postern"]
