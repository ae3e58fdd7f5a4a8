//go:build linux

package datastore

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"syscall"
	"testing"

	"github.com/cenkalti/backoff/v5"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/fileutil"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/postern-project/postern/host/datadir"
)

func TestNoPassingFaultAdvisesAReset(t *testing.T) {
	dir, ec := datadir.Dir(t.TempDir()), embed.NewConfig()
	ec.Dir, ec.ListenPeerUrls, ec.ListenClientUrls = dir.Etcd(), nil, nil
	e, err := startInstance(t.Context(), *ec, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	defer e.close(t.Context())
	if err := e.awaitReady(t.Context(), func() error { return nil }); err != nil {
		t.Fatal(err)
	}
	m := &member{dir: dir}
	m.instance.Store(e)
	advice := []string{m.quorumAdvice()}
	for _, cause := range []error{
		errors.New("error scanning unapplied entries [1, 167): requested index is unavailable due to compaction"),
		syscall.ENOSPC, syscall.EMFILE, syscall.ENOMEM, syscall.EROFS, syscall.EACCES, fileutil.ErrLocked,
	} {
		advice = append(advice, m.addAdvice(t.Context(), fmt.Errorf("%w: %w", errFatal, cause)).Error())
	}
	for _, text := range advice {
		if strings.Contains(text, "--cluster-reset") || strings.Contains(text, "is damaged") {
			t.Error(text)
		}
	}
}

func TestOnlyLastingFaultsAreFinal(t *testing.T) {
	handshake := func(text string) error {
		return judgeExternal(status.Error(codes.Unavailable, "connection error: authentication handshake failed: "+text))
	}
	for want, errs := range map[bool][]error{
		false: {
			unlessTransient(status.Error(codes.Unknown, "raft proposal dropped")),
			unlessTransient(fmt.Errorf("store the CA keys: %w", status.Error(codes.Internal, "stream terminated by RST_STREAM"))),
			unlessTransient(fmt.Errorf("store the CA keys: %w", rpctypes.ErrLeaderChanged)),
			handshake("tls: failed to verify certificate: x509: certificate has expired or is not yet valid"),
			handshake("remote error: tls: internal error"),
		},
		true: {
			unlessTransient(errors.New("the CA keys are not those in the datastore")),
			unlessTransient(rpctypes.ErrPermissionDenied),
			handshake("tls: failed to verify certificate: x509: certificate signed by unknown authority"),
			handshake("remote error: tls: certificate required"),
		},
	} {
		for _, err := range errs {
			if final := errors.As(err, new(*backoff.PermanentError)); err == nil || final != want {
				t.Errorf("%v: final is %t", err, final)
			}
		}
	}
}
