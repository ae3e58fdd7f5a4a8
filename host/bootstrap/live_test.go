package bootstrap_test

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/postern-project/postern/host/bootstrap"
	"github.com/postern-project/postern/host/datastore/storetest"
	"github.com/postern-project/postern/host/internal/rollout"
	"github.com/postern-project/postern/host/pki"
	"github.com/postern-project/postern/host/token"
)

const testTopic rollout.Topic = "testing"

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

type alone struct{}

func (alone) Members(context.Context) ([]rollout.Member, error) {
	return []rollout.Member{{Name: "one", Up: true}}, nil
}

// onDisk fails to apply an Identity that has not been written.
type onDisk struct{ *storetest.Server }

func (p onDisk) Apply(_ context.Context, id *bootstrap.Identity) error {
	written, err := bootstrap.Read(p.Dir)
	if err == nil && (written.Secrets != id.Secrets || !written.Bundle.Equal(id.Bundle)) {
		err = errors.New("the disk is behind")
	}
	return err
}

func newLive(s *storetest.Server) (*bootstrap.Live, *rollout.Servers) {
	servers := rollout.New("one", s.Client(), alone{}, s.Log)
	return bootstrap.NewLive(s.Identity, s.Dir, s.Client(), servers, s.Log), servers
}

func run(t *testing.T, loops ...func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for _, loop := range loops {
		running.Go(func() { loop(ctx) })
	}
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}

func replaceCAs(id *bootstrap.Identity) (err error) {
	id.Bundle, err = pki.NewBundle()
	return err
}

func TestChangesReachTheDiskOfAServerThatRunsOrStartsLater(t *testing.T) {
	s := storetest.Started(t, "one")
	first := s.Identity
	pinned := token.Full(first.Bundle[pki.ServerCAFile], token.ServerUser, storetest.Token)
	live, servers := newLive(s)
	live.Follow(testTopic, onDisk{s})
	stop := run(t, live.Run, servers.Run)

	var updates sync.WaitGroup
	for range 3 {
		updates.Go(func() {
			if _, err := live.Update(t.Context(), func(id *bootstrap.Identity) error { id.Secrets.Agent += "+"; return nil }); err != nil {
				t.Error(err)
			}
		})
	}
	updates.Wait()
	revision, err := live.Update(t.Context(), replaceCAs)
	must(t, err, servers.Await(t.Context(), testTopic, revision, time.Minute))
	if now := live.Current(); now.Secrets.Agent != first.Secrets.Agent+"+++" || now.Bundle.Equal(first.Bundle) {
		t.Fatal("a change was lost")
	}
	if again, err := live.Update(t.Context(), func(*bootstrap.Identity) error { return nil }); err != nil || again != revision {
		t.Fatalf("no change moved the revision from %d to %d: %v", revision, again, err)
	}
	_, err = live.Update(t.Context(), func(id *bootstrap.Identity) error { delete(id.Bundle, pki.ServerCAFile); return nil })
	storetest.Refused(t, err, "not whole")

	stop()
	var missed pki.Bundle
	_, err = live.Update(t.Context(), func(id *bootstrap.Identity) error {
		defer func() { missed = id.Bundle }()
		return replaceCAs(id)
	})
	must(t, err)
	s.Stop(t)
	s.Args = append(s.Args, "--token="+pinned.Text())
	s.MustStart(t)
	must(t, onDisk{s}.Apply(t.Context(), s.Identity))
	if !s.Identity.Bundle.Equal(missed) {
		t.Fatal("the start did not take over what it had missed")
	}
	entries, err := os.ReadDir(s.Dir.Server())
	must(t, err)
	for _, entry := range entries {
		if strings.Contains(entry.Name(), "-old-") || entry.Name() == "identity.next" {
			t.Errorf("%s was left behind", entry.Name())
		}
	}
}
