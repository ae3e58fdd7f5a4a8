# `make help` lists the targets.

export GOTOOLCHAIN := go1.27.3
export CGO_ENABLED := 0
export GOFLAGS := -buildvcs=false -trimpath

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
LDFLAGS = -s -w -X github.com/postern-project/postern/host/version.Version=$(VERSION)
PREFIX ?= /usr/local

# Downloads and tools are kept here. The lab reads the same variable.
LAB_CACHE ?= .cache
export LAB_CACHE

KUBE_PROGRAMS := kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl
KUBE_FROM ?= $(if $(shell command -v micromamba),conda,go)
KUBE_CONDA_VERSION := 1.34.3
KUBE_GO_VERSION = $(shell awk '$$1 == "k8s.io/kubernetes" { print $$2 }' cmd/kube/go.mod)
# KUBE_BIN_DIR names other Kubernetes programs to run, test and package than those in bin.
KUBE := $(if $(KUBE_BIN_DIR),,bin/kubectl)

LINT_VERSION := v2.15.0
LINT := $(LAB_CACHE)/golangci-lint-$(LINT_VERSION)/golangci-lint

.DEFAULT_GOAL := build
.DELETE_ON_ERROR:
.PHONY: build kube kube-conda kube-go run test test-unit test-integration test-race lint check-darwin install dist clean help

define BUILD
go build -ldflags '$(LDFLAGS)' -o bin/ -tags=tunnelonly ./cmd/postern-agent
go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/postern
endef

build: ## Build bin/postern and bin/postern-agent
	$(BUILD)

# Lets `sudo make install` follow `make` although root has no go on its PATH.
bin/postern: go.mod $(shell find cmd/internal cmd/postern cmd/postern-agent host modules sdk -type f)
	$(BUILD)

kube: kube-$(KUBE_FROM) ## Put the Kubernetes programs in bin: from conda-forge if micromamba is on PATH, else or with KUBE_FROM=go from source

bin/kubectl:
	@$(MAKE) --no-print-directory kube

KUBE_CONDA := $(LAB_CACHE)/kubernetes-$(KUBE_CONDA_VERSION)

$(KUBE_CONDA)/.complete:
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$$(realpath -m $(@D))" --channel conda-forge \
		$(foreach part,server node client,kubernetes-$(part)=$(KUBE_CONDA_VERSION))
	touch $@

kube-conda: $(KUBE_CONDA)/.complete
	mkdir -p bin
	rm -f bin/kube $(KUBE_PROGRAMS:%=bin/%)
	cp $(KUBE_PROGRAMS:%=$(KUBE_CONDA)/bin/%) bin/

kube-go: stamp = -X k8s.io/component-base/version.git
kube-go:
	@echo "Building Kubernetes $(KUBE_GO_VERSION). The first time, this takes about ten minutes on two cores."
	go build -C cmd/kube -o ../../bin/kube -ldflags \
		'-s -w $(stamp)Version=$(KUBE_GO_VERSION) $(stamp)Major=1 $(stamp)Minor=$(word 2,$(subst ., ,$(KUBE_GO_VERSION)))' .
	for program in $(KUBE_PROGRAMS); do ln -sf kube bin/$$program; done

kube-%:
	$(error KUBE_FROM is "$*"; it must be conda or go)

run: build $(KUBE) ## Start a cluster in the lab and show kubectl reaching a cut-off pod; ONCE=1 exits after the tour
	go build -o $(LAB_CACHE)/tour ./integration/tour
	@LAB_POSTERN=bin/postern exec $(LAB_CACHE)/tour $(if $(filter-out 0,$(ONCE)),-once)

.PHONY: modules check-modules plugins bench-policy

WASM_BUILD := GOOS=wasip1 GOARCH=wasm GOWASM= GOEXPERIMENT= go build -buildmode=c-shared -ldflags='-s -w -buildid='
MODES := disabled agent pod cluster
fresh-module = $(WASM_BUILD) -o $(LAB_CACHE)/modules/$$mode.wasm ./modules/$$mode
same-module = gzip -dc modules/compiled/$$mode.wasm.gz | cmp -s - $(LAB_CACHE)/modules/$$mode.wasm

modules: ## Compile the built-in policies into modules/compiled; run it after any change to modules or sdk
	for mode in $(MODES); do $(fresh-module) || exit; \
		$(same-module) || gzip -9n <$(LAB_CACHE)/modules/$$mode.wasm >modules/compiled/$$mode.wasm.gz || exit; done

check-modules: ## Check that the compiled built-in policies match their source
	@for mode in $(MODES); do $(fresh-module) || exit; \
		$(same-module) || { echo "modules/compiled/$$mode.wasm.gz does not match its source; run make modules"; exit 1; }; done

CLANG ?= clang

plugins: ## Compile the example policies into plugins/*.wasm; the one in C needs clang and wasm-ld
	for name in $(patsubst plugins/%/main.go,%,$(wildcard plugins/*/main.go)); do $(WASM_BUILD) -o plugins/$$name.wasm ./plugins/$$name || exit; done
	@if command -v $(CLANG) >/dev/null; then $(MAKE) --no-print-directory -C plugins/port-guard CLANG=$(CLANG) OUT=../port-guard.wasm; \
		else echo "Left out port-guard, which is in C: install clang and lld to build it."; fi

bench-policy: plugins $(KUBE) ## Measure the policy chain, and dials beside a slow module, and rewrite those tables
	go run ./integration/policy/bench -write
	go test -run '^$$' -bench SlowModule -benchtime 1x -v ./integration/policy -write

# lint runs go vet, which go test would repeat for every dependency and every set of flags.
GO_TEST := go test -vet=off

test: test-unit test-integration test-race ## Run every test

test-unit: ## Run the unit tests, with the race detector
	CGO_ENABLED=1 $(GO_TEST) -race $(TESTFLAGS) $$(go list ./... | grep -v /integration/)

# The results are never cached, since go cannot see that they depend on the built postern.
test-integration: $(KUBE) ## Run the end-to-end tests; AREA=routing runs one package, TESTFLAGS='-run X -v' one test
	$(GO_TEST) -count=1 -p 2 -timeout 40m $(TESTFLAGS) ./integration/$(if $(AREA),$(AREA)/)...
	@[ "$$(id -u)" = 0 ] || echo "SKIPPED: every test of real pods, since they need root. TESTFLAGS=-v names them."
	@command -v micromamba >/dev/null || echo "SKIPPED: the tests that fetch an S3 server, Prometheus or clang, since micromamba is not on PATH."

# A server takes several times as long to start under the race detector, so CI runs only tests with one server.
RACE_TESTS := TestJoining TestCertificatesRenewUnderAnOpenStream
race-suite = $(if $(AREA),./integration/$(AREA),-run '^($(subst $() ,|,$(RACE_TESTS)))$$' ./integration/trust)

test-race: $(KUBE) ## Run the end-to-end tests of joining and renewal, or those of AREA, on a postern built with the race detector
	@for name in $(RACE_TESTS); do grep -qs "^func $$name(" integration/trust/*_test.go || { echo "RACE_TESTS: there is no $$name"; exit 1; }; done
	CGO_ENABLED=1 go build -race -ldflags=-w -o $(LAB_CACHE)/postern-race ./cmd/postern
	LAB_POSTERN=$(abspath $(LAB_CACHE))/postern-race $(GO_TEST) -count=1 -timeout 40m $(race-suite) $(TESTFLAGS)

.PHONY: soak

RESTARTS ?= 1000

soak: $(KUBE) ## Restart a lone server RESTARTS (1000) times, every other time after kill -9; not part of CI
	go test -count=1 -v -timeout 3h -run TestALoneServerAlwaysRestarts ./integration/datastore/ -restarts $(RESTARTS)

.PHONY: rotations

rotations: $(KUBE) ## Rotate tokens and keys on three servers, killing one at every step; ONLY=own/rotate-keys runs one; not part of CI
	go test -count=1 -v -timeout 2h -run 'TestRotations/$(ONLY)' ./integration/rotation/ -kill

.PHONY: conformance

CONFORMANCE := $(abspath $(LAB_CACHE))/conformance
# Optimisation and debug data would only lengthen the build.
CONFORMANCE_FLAGS := -C integration/conformance/upstream -gcflags 'all=-N -l -dwarf=false' -ldflags '-s -w'

conformance: $(KUBE) ## Run Kubernetes' own specs in the lab, as root; SUITE=tunnel or shops runs one suite, FOCUS=regexp some of it
	mkdir -p $(CONFORMANCE)
	go test $(CONFORMANCE_FLAGS) -vet=off -c -o $(CONFORMANCE)/e2e.test .
	go build $(CONFORMANCE_FLAGS) -o $(CONFORMANCE)/ tool
	install -m 644 "$$(go list -C integration/conformance/upstream -m -f '{{.Dir}}' k8s.io/kubernetes)"/test/images/agnhost/porter/localhost.* $(CONFORMANCE)
	go build -ldflags '-s -w' -o $(CONFORMANCE)/run ./integration/conformance
	$(CONFORMANCE)/run -programs=$(CONFORMANCE) -suite='$(SUITE)' -focus='$(FOCUS)'

.PHONY: bench bench-sites bench-tunnel bench-index bench-idle
.NOTPARALLEL: bench

bench: bench-tunnel bench-index bench-policy bench-sites bench-idle ## Run every benchmark; docs/performance.md says how to read them

bench-tunnel: build $(KUBE) ## Measure the tunnel beside its peers and with 5,000 agents, and rewrite those tables; BENCHFLAGS=-h lists options
	go build -o $(LAB_CACHE)/bench ./integration/bench
	LAB_POSTERN=bin/postern $(LAB_CACHE)/bench -write $(BENCHFLAGS)

bench-sites: build $(KUBE) ## As root, measure the pod network beside stock wireguard-go and with 1,000 peers, and rewrite those tables
	go build -o $(LAB_CACHE)/bench-sites ./integration/sites/bench
	LAB_POSTERN=bin/postern $(LAB_CACHE)/bench-sites -write

bench-idle: build $(KUBE) ## Count an idle node's bytes beside the last release's, as root, and rewrite that table
	go build -o $(LAB_CACHE)/bench-idle ./integration/nodes/bench
	LAB_POSTERN=bin/postern $(LAB_CACHE)/bench-idle -write $(BENCHFLAGS)

bench-index: ## Measure the route index with 150,000 pods, and rewrite that table
	go run ./integration/routing/bench -write

$(LINT):
	GOBIN="$$(realpath -m $(@D))" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

LINTED ?= . integration/bench/peers
# To check types in these would be to compile Kubernetes, so they get gofmt and go mod tidy alone.
KUBE_MODULES := cmd/kube integration/conformance/upstream

lint: $(LINT) ## Run gofmt, go vet and golangci-lint
	@unformatted=$$("$$(go env GOROOT)/bin/gofmt" -l cmd host integration modules plugins sdk) && \
		[ -z "$$unformatted" ] || { echo "Run gofmt on: $$unformatted"; exit 1; }
	for module in $(LINTED); do \
		(cd $$module && go mod tidy -diff && go vet ./... && $(abspath $(LINT)) run ./...) || exit; done
	for module in $(KUBE_MODULES); do go mod tidy -C $$module -diff || exit; done
	GOOS=wasip1 GOARCH=wasm go vet ./sdk/... ./modules/... ./plugins/...

check-darwin:
	GOOS=darwin GOARCH=arm64 go build -o /dev/null ./cmd/postern

install: bin/postern $(KUBE) ## Install postern, the Kubernetes programs and the systemd units under PREFIX (/usr/local)
	PREFIX="$(PREFIX)" DESTDIR="$(DESTDIR)" .ci/package install

dist: build $(KUBE) ## Write release archives and their checksums to dist
	VERSION="$(VERSION)" .ci/package dist

clean: ## Remove bin, dist and .cache
	rm -rf bin dist .cache

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
