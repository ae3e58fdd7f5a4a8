//go:build linux

package datastore_test

import (
	"context"
	"crypto/tls"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/postern-project/postern/host/background"
	"github.com/postern-project/postern/host/datastore/storetest"
)

func TestARunningMemberTakesNewCAsAndDropsTheOld(t *testing.T) {
	s := storetest.Started(t, "one")
	s.Put(t, "k", "v")
	access := s.Access()
	old, err := tls.LoadX509KeyPair(access.CertFile, access.KeyFile)
	must(t, err)
	admitsOld := func() bool {
		conn, err := tls.Dial("tcp", strings.TrimPrefix(access.Endpoints[0], "https://"), &tls.Config{
			InsecureSkipVerify: true, NextProtos: []string{"h2"},
			GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &old, nil },
		})
		must(t, err)
		defer conn.Close()
		_, err = io.ReadFull(conn, make([]byte, 1))
		return err == nil
	}
	// Requests keep coming while etcd stops.
	var asking sync.WaitGroup
	ctx, cancel := context.WithCancel(t.Context())
	defer asking.Wait()
	defer cancel()
	asking.Go(func() {
		for background.Pause(ctx, time.Millisecond) {
			_, _ = s.Members(ctx)
		}
	})
	bundle, err := s.Identity.Bundle.Begin(nil)
	for step := 1; step <= 3; step++ {
		must(t, err, bundle.Write(s.Dir.TLS()), s.Authorities.Follow(bundle), s.Keeper.RenewDue(), s.ReloadAuthorities(t.Context()))
		if s.Get(t, "k") != "v" || admitsOld() != (step < 3) {
			t.Fatalf("at step %d, k is %q, and the old certificate is admitted: %v", step, s.Get(t, "k"), admitsOld())
		}
		bundle, err = bundle.Advance()
	}
}
