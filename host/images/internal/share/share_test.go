package share

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/postern-project/postern/host/atomicfile"
)

func TestContentTravelsBothWays(t *testing.T) {
	r, app, latest := newRig(t), newImage("a.example/app:1"), newImage("a.example/app:latest")
	holder, asker := r.node(t, "holder", "", app, latest), r.node(t, "asker", "")
	for _, way := range []Way{Direct, Relay} {
		manifest, err := asker.Manifest(t.Context(), way, digest.FromBytes(app.manifest))
		whole, wholeErr := asker.read(t, way, app, "")
		rest, restErr := asker.read(t, way, app, "bytes=10-")
		if must(t, err, wholeErr, restErr); !bytes.Equal(manifest, app.manifest) || whole != string(app.layer) || rest != whole[10:] {
			t.Errorf("%s: got %d, %d and %d bytes", way, len(manifest), len(whole), len(rest))
		}
	}
	if got, err := asker.Resolve(t.Context(), app.name); got != digest.FromBytes(app.manifest) {
		t.Errorf("the tag is %s, %v", got, err)
	}
	if got, err := asker.Resolve(t.Context(), latest.name); !errors.Is(err, ErrNotFound) {
		t.Errorf("latest is %s, %v", got, err)
	}

	holder.publish(t, "", latest)
	if _, err := asker.Get(t.Context(), relayPath+"?node=holder&digest="+digest.FromBytes(app.layer).String()); err == nil || !strings.Contains(err.Error(), "does not offer") {
		t.Errorf("content that is on the disk but not offered: %v", err)
	}
	holder.disconnect()
	eventually(t, "the holder to be forgotten", func() bool {
		_, err := asker.read(t, Direct, latest, "")
		return errors.Is(err, ErrNotFound)
	})
}

func TestWrongContentIsCaughtAndItsNodePassedOver(t *testing.T) {
	r, app := newRig(t), newImage("a.example/app:1")
	bad, asker := r.node(t, "bad", "east", app), r.node(t, "asker", "east")
	for i := range 4 {
		r.node(t, fmt.Sprint("far-", i), "west", app)
	}
	for _, content := range [][]byte{app.layer, app.manifest} {
		must(t, os.WriteFile(bad.store.path(digest.FromBytes(content)), content[1:], 0o600))
	}
	if _, err := asker.read(t, Direct, app, ""); !errors.Is(err, errWrongContent) {
		t.Errorf("from the node behind the same router: %v", err)
	}
	if got, err := asker.read(t, Direct, app, ""); got != string(app.layer) {
		t.Errorf("the second try: %v", err)
	}
	if got, err := NewClient(asker, discard).Manifest(t.Context(), Direct, digest.FromBytes(app.manifest)); !bytes.Equal(got, app.manifest) {
		t.Errorf("got the manifest %s, %v", got, err)
	}
}

func TestANeighbourFollowsADownload(t *testing.T) {
	r, app := newRig(t), newImage("a.example/app:1")
	first, second, d := r.node(t, "first", ""), r.node(t, "second", ""), digest.FromBytes(app.layer)
	ingest := filepath.Join(string(first.store), "ingest", "x")
	for name, content := range map[string]string{"ref": "k8s.io/7/layer-" + d.String(), "total": fmt.Sprint(len(app.layer)), "data": ""} {
		must(t, atomicfile.Write(filepath.Join(ingest, name), []byte(content), 0o600))
	}
	if _, err := first.read(t, Direct, app, ""); !errors.Is(err, ErrNotFound) {
		t.Fatalf("the first to ask: %v", err)
	}
	if _, err := second.read(t, Direct, app, ""); err == nil || !strings.Contains(err.Error(), "does not have") {
		t.Fatalf("a download that was given up: %v", err)
	}
	defer first.downloads.Begin(d)()
	// It returns although not a byte has come.
	response, err := second.Blob(t.Context(), Direct, d, "")
	must(t, err)
	defer response.Body.Close()
	if _, err := first.read(t, Direct, app, ""); !errors.Is(err, ErrNotFound) {
		t.Errorf("the first was sent to wait for the second: %v", err)
	}
	file, err := os.OpenFile(filepath.Join(ingest, "data"), os.O_APPEND|os.O_WRONLY, 0)
	must(t, err, os.RemoveAll(ingest))
	_, err = file.Write(app.layer)
	must(t, err, file.Close())
	if got, err := io.ReadAll(response.Body); err != nil || !bytes.Equal(got, app.layer) {
		t.Errorf("got %d bytes, %v", len(got), err)
	}
}

func TestADirectFetchTakesTheRightMachineAndTicket(t *testing.T) {
	r, app := newRig(t), newImage("a.example/app:1")
	holder, asker := r.node(t, "holder", "", app), r.node(t, "asker", "")
	o := order{way: Direct, digest: digest.FromBytes(app.layer)}
	for name, change := range map[string]func(*source){
		"another machine": func(s *source) { s.Certificate = asker.inventory.Certificate },
		"no ticket":       func(s *source) { s.Ticket = "" },
		"other content":   func(s *source) { s.Ticket = signTicket(holder.secret, digest.FromBytes(app.manifest), time.Hour) },
		"another node's":  func(s *source) { s.Ticket = signTicket(asker.secret, o.digest, time.Hour) },
		"expired":         func(s *source) { s.Ticket = signTicket(holder.secret, o.digest, 0) },
	} {
		sources, err := ask[[]source](t.Context(), asker.Client, findPath, map[string][]string{"way": {string(Direct)}, "digest": {o.digest.String()}})
		must(t, err)
		change(&sources[0])
		if _, err := asker.open(t.Context(), sources[0], o); err == nil || !strings.Contains(err.Error(), name) && !strings.Contains(err.Error(), "takes a ticket") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestOnlyLikelyNeighboursAreDialled(t *testing.T) {
	a, b := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	if got := (place{seenAt: a}).nearness(place{seenAt: b, routed: true}); got != 0 {
		t.Errorf("a shop and a data centre have the nearness %d", got)
	}
	if here := (place{"r1", a, true}); here.nearness(place{"r1", b, false}) <= here.nearness(place{"r2", a, true}) || here.nearness(place{"r2", b, true}) == 0 {
		t.Error("the router does not count most, or a routed network not at all")
	}
}

func TestOneNodeCannotChangeATagThatAnotherHas(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		honest, stolen, server := random.IntN(4), 1+random.IntN(4), random.IntN(3) == 0
		var votes []vote
		for i := range honest + stolen {
			votes = append(votes, vote{resolution: resolution{map[bool]digest.Digest{true: "right", false: "wrong"}[i < honest], fmt.Sprint(i)}})
		}
		var want digest.Digest
		switch {
		case server:
			votes, want = append(votes, vote{resolution{"right", "server"}, true}), "right"
		case honest > stolen:
			want = "right"
		case honest < stolen:
			want = "wrong"
		}
		random.Shuffle(len(votes), func(i, j int) { votes[i], votes[j] = votes[j], votes[i] })
		if got, err := elect(votes); got.Digest != want || (err != nil) != (want == "") {
			t.Fatalf("%v: got %v, %v", votes, got, err)
		}
	}
}

func FuzzInventory(f *testing.F) {
	text, _ := json.Marshal(inventory{Version: "1", Blobs: []key{3, 1}, Tags: map[key]digest.Digest{1: digest.FromString("")}})
	f.Add(string(text), "5.00")
	f.Add(`{"tags": {"1": "sha256:../../etc"}}`, "")
	f.Fuzz(func(t *testing.T, text, ticket string) {
		if validTicket(ticket, []byte("secret"), "d", 0) {
			t.Errorf("%q passed for a ticket", ticket)
		}
		v, err := readInventory(strings.NewReader(text))
		if err != nil {
			return
		}
		for _, k := range v.Blobs {
			if !v.has(k) {
				t.Errorf("it does not find %d", k)
			}
		}
		for _, d := range v.Tags {
			if filepath.Dir(Store("s").path(d)) != "s/blobs/sha256" {
				t.Errorf("it took the digest %q", d)
			}
		}
	})
}

// Else every stop of a server would wait out the time that open streams get.
func TestAStoppedTrackerLeavesNoStream(t *testing.T) {
	r := newRig(t)
	r.node(t, "holder", "")
	streams := func(want int) func() bool {
		return func() bool {
			agent, _ := r.agents.Agent("holder")
			return agent.Streams == want
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go NewTracker(r.agents, r, r.port, discard).Run(ctx)
	eventually(t, "a stream for each tracker", streams(2))
	cancel()
	eventually(t, "the second stream to end", streams(1))
}
